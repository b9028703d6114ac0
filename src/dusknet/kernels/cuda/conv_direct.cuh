// What the two convolutions share: a warp's tile of an implicit GEMM, whose rows are pixels and
// whose columns are filters.
//
// A dot product may take its terms in any order, so each lane loads whole runs of a window as they
// lie in memory, and the host stores the weights to match. It also deals out the columns so that a
// lane ends up with eight neighbouring filters: one byte of signs, or one 16-byte store of halves.
//
// direct.py defines:
//   PRODUCT              AND or XOR of signs, or HALVES
//   SIZE, WORDS, FILTERS the window's side, the 32-bit words to an input pixel, the filters
//   RUN                  the words that a lane loads at once
//   ROW_TILES, GROUPS    a warp's share: so many times 16 pixels by so many times 32 filters
//   WARPS                to a block; they share their filters
//   RESIDENT             the blocks that a multiprocessor must have registers for
//   AHEAD                the stages whose operands mma.cu keeps in flight
//   Float, CURVE, WRITES_FLOATS, ADDS_RESIDUAL, WRITES_SIGNS
#pragma once
#include "activations.cuh"
#include "structs.cuh"

enum Product { AND, XOR, HALVES };

constexpr int ROW_WORDS = SIZE * WORDS, WINDOW_WORDS = SIZE * ROW_WORDS;
constexpr int STAGE_WORDS = 4 * RUN, STAGES = (WINDOW_WORDS + STAGE_WORDS - 1) / STAGE_WORDS;
constexpr int ROWS = 2 * ROW_TILES, COLUMN_TILES = 4 * GROUPS;  // that one lane has a part in
constexpr int BLOCKS_ACROSS = (FILTERS + 32 * GROUPS - 1) / (32 * GROUPS);
constexpr bool WHOLE_TILES = FILTERS % (32 * GROUPS) == 0;
constexpr bool COMPARES_INTEGERS = PRODUCT != HALVES && !WRITES_FLOATS && !ADDS_RESIDUAL;
constexpr bool WAITS_FOR_MEMORY = WINDOW_WORDS < 64;  // rather than for its products

template <Product> struct SumOf { using Type = int; };
template <> struct SumOf<HALVES> { using Type = float; };
using Sum = SumOf<PRODUCT>::Type;
using Words = Run<unsigned, RUN>;

struct Convolution {
  Map<const unsigned> windows;  // the top left word of each output pixel's window
  Map<const Float> residual;    // may be `floats` itself
  Map<Float> floats;
  Map<unsigned> signs;
  const Words* weights;
  const int* kinds;
  const int* table;  // [kind][filter]: the most misses if COMPARES_INTEGERS, or else the bases
  const float *gain, *bias;
  Pixels pixels;
  unsigned input_row;  // in words
  float slope;
  unsigned zero;
};

// One lane's part in a tile.
struct Tile {
  const Convolution& job;
  const unsigned first_pixel, first_group;
  const unsigned lane = threadIdx.x % 32;
  const int first_filter = 32 * first_group + 8 * (lane % 4);
  const unsigned* windows[ROWS];
  unsigned kinds[ROWS];
  Sum sums[ROW_TILES][COLUMN_TILES][4] = {};
  int set_bits[ROW_TILES][4] = {};  // of each window; AND alone needs them

  __device__ Tile(const Convolution& job, unsigned first_pixel, unsigned first_group)
      : job(job), first_pixel(first_pixel), first_group(first_group) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      windows[row] = job.windows.at(pixel(row));
      kinds[row] = PRODUCT == HALVES ? 0 : job.kinds[pixel(row).in_image];
#pragma unroll
      for (int group = 0; group < GROUPS; group++)
        if (ADDS_RESIDUAL && WAITS_FOR_MEMORY && real_filters(group))
          prefetch(job.residual.at(pixel(row)) + first_filter + 32 * group);
    }
  }

  // Rows past the batch's end repeat its last pixel. They may store it again, which saves a branch,
  // unless their residual could be the sum already.
  __device__ unsigned number(int row) const { return first_pixel + 8 * row + lane / 4; }
  __device__ bool is_real(int row) const { return !ADDS_RESIDUAL || number(row) < job.pixels.count; }
  __device__ Pixel pixel(int row) const {
    return job.pixels[min(number(row), job.pixels.count - 1)];
  }
  __device__ int real_filters(int group) const {
    return WHOLE_TILES ? 8 : min(max(FILTERS - first_filter - 32 * group, 0), 8);
  }

  // Words past the window's end read as 0, as the weights there are.
  __device__ Words load(int row, int stage) const {
    auto at = [&](unsigned word) {
      return windows[row] + (word / ROW_WORDS * job.input_row + word % ROW_WORDS);
    };
    const unsigned first = stage * STAGE_WORDS + lane % 4 * RUN;
    Words run = {};
    if constexpr (WORDS % RUN == 0) {
      if (WINDOW_WORDS % STAGE_WORDS == 0 || first < WINDOW_WORDS) run = *(const Words*)at(first);
    } else {
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (first + i < WINDOW_WORDS) run[i] = *at(first + i);
    }
    return run;
  }

  // For signs, minus the misses. Under AND that lacks the filter's set bits, which the table has.
  __device__ Sum score(int row, int group, int filter) const {
    Sum sum = sums[row / 2][4 * group + filter / 2][row % 2 * 2 + filter % 2];
    if constexpr (PRODUCT == AND) return 2 * sum - set_bits[row / 2][row % 2 * 2];
    return PRODUCT == XOR ? -sum : sum;
  }

  __device__ void finish() const {
    Float* floats[ROWS];
    unsigned char* signs[ROWS];
    // These come first: no load could pass a store that may hit the same buffer.
    Eight<Float> residuals[ROWS][GROUPS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      floats[row] = job.floats.at(pixel(row)) + first_filter;
      signs[row] = (unsigned char*)job.signs.at(pixel(row)) + first_filter / 8;
      const Float* residual = job.residual.at(pixel(row)) + first_filter;
#pragma unroll
      for (int group = 0; group < GROUPS; group++)
        if (ADDS_RESIDUAL && is_real(row) && real_filters(group))
          residuals[row][group] = *(const Eight<Float>*)(residual + 32 * group);
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        finish(row, group, residuals[row][group], floats[row], signs[row]);
  }

  __device__ void finish(int row, int group, const Eight<Float>& residual, Float* floats,
                         unsigned char* signs) const {
    const auto gain = constants(job.gain + first_filter + 32 * group);
    const auto bias = constants(job.bias + first_filter + 32 * group);
    const auto entries = constants(job.table + (kinds[row] + first_filter) + 32 * group);
    Run<float, 8> y;
    unsigned negatives = 0;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
      const Sum own = score(row, group, i);
      const float z = gain[i] * (PRODUCT == HALVES ? own : 2 * own + entries[i]) + bias[i];
      y[i] = activated(z, job.slope) + 0.0f;  // which turns -0, a positive, into 0
      if (ADDS_RESIDUAL) y[i] += residual[i];
      const unsigned top = COMPARES_INTEGERS ? (int)own + entries[i] : __float_as_uint(y[i]);
      negatives = __funnelshift_l(top, negatives, 1);
    }
    if (WRITES_FLOATS && is_real(row) && real_filters(group))
      *(Eight<Float>*)(floats + 32 * group) = Eight<Float>::of(y);
    if (WRITES_SIGNS && is_real(row) && (WHOLE_TILES || 32 * (first_group + group) < FILTERS))
      signs[4 * group] = ~negatives & (1 << real_filters(group)) - 1;
  }
};
