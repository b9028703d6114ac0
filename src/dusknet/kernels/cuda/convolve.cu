// Convolution as an implicit GEMM on tensor cores: pixels are rows, and filters are columns.
//
// Operands go straight from L1 to registers, with no shared memory and no barrier. A dot product
// may take its terms in any order, so each lane loads whole runs of a window as they lie in memory,
// and the host stores the weights to match. It also deals out the columns so that a lane ends up
// with eight neighbouring filters: one byte of signs, or one 16-byte store of halves.
//
// convolution.py defines:
//   PRODUCT              AND or XOR of signs, or HALVES
//   SIZE, WORDS, FILTERS the window's side, the 32-bit words to an input pixel, the filters
//   RUN                  the words that a lane loads at once
//   ROW_TILES, GROUPS    a warp's share: so many times 16 pixels by so many times 32 filters
//   DOWN, ACROSS         a block's warps, along pixels and along filters
//   AHEAD                the stages whose operands are in flight
//   RESIDENT             the blocks that a multiprocessor must have registers for
//   Float, WRITES_FLOATS, ADDS_RESIDUAL, WRITES_SIGNS
enum Product { AND, XOR, HALVES };

#include "maps.cuh"

constexpr int ROW_WORDS = SIZE * WORDS, WINDOW_WORDS = SIZE * ROW_WORDS;
constexpr int STAGE_WORDS = 4 * RUN, STAGES = (WINDOW_WORDS + STAGE_WORDS - 1) / STAGE_WORDS;
constexpr int ROWS = 2 * ROW_TILES, COLUMN_TILES = 4 * GROUPS;  // that one lane has a part in
constexpr int BLOCK_FILTERS = 32 * GROUPS * ACROSS;
constexpr int BLOCKS_ACROSS = (FILTERS + BLOCK_FILTERS - 1) / BLOCK_FILTERS;
constexpr bool WHOLE_TILES = FILTERS % (32 * GROUPS) == 0;
constexpr bool COMPARES_INTEGERS = PRODUCT != HALVES && !WRITES_FLOATS && !ADDS_RESIDUAL;

template <Product> struct SumOf { using Type = int; };
template <> struct SumOf<HALVES> { using Type = float; };
using Sum = SumOf<PRODUCT>::Type;
using Words = Run<unsigned, RUN>;

struct Convolution {
  Map<const unsigned> windows;  // the top left word of each output pixel's window
  Map<const Float> residual;    // may be `floats` itself
  Map<Float> floats;
  Map<unsigned> signs;
  const Words* weights;  // [group][stage][column tile][lane]
  const int* kinds;
  const int* table;  // [kind][filter]: the most misses if COMPARES_INTEGERS, or else the bases
  const float *gain, *bias;
  Pixels pixels;
  unsigned input_row;  // in words
  float slope;
  unsigned zero;
};

struct Operands {
  Words rows[ROWS], columns[COLUMN_TILES];
};

struct Sums {
  Sum tiles[ROW_TILES][COLUMN_TILES][4];
  int set_bits[ROW_TILES][4];  // of each window; AND alone needs them
};

__device__ inline unsigned place_of(unsigned word, unsigned input_row) {
  return word / ROW_WORDS * input_row + word % ROW_WORDS;
}

// Words past the window's end read as 0, as the weights there are.
__device__ inline Words load_run(const unsigned* window, unsigned first, unsigned input_row) {
  Words run = {};
  if constexpr (WORDS % RUN == 0) {
    if (WINDOW_WORDS % STAGE_WORDS == 0 || first < WINDOW_WORDS)
      run = *(const Words*)(window + place_of(first, input_row));
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (first + i < WINDOW_WORDS) run[i] = window[place_of(first + i, input_row)];
  }
  return run;
}

template <class S>
__device__ inline void multiply(S (&sums)[4], const unsigned* upper, const unsigned* lower,
                                const unsigned* column) {
  if constexpr (PRODUCT == HALVES) multiply_halves(sums, upper, lower, column);
  else if constexpr (PRODUCT == AND) count_both(sums, upper, lower, column);
  else count_different(sums, upper, lower, column);
}

__device__ inline void accumulate(Sums& sums, const Operands& operands, unsigned zero) {
  const unsigned all_set[] = {~0u, ~0u};
#pragma unroll
  for (int word = 0; word < RUN; word += 2)
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      // The instruction wants the rows' words interleaved. ptxas repeats plain moves before every
      // product, but does an XOR that it cannot see through once.
      const Words &even = operands.rows[2 * tile], &odd = operands.rows[2 * tile + 1];
      const unsigned upper[] = {even[word] ^ zero, even[word + 1] ^ zero};
      const unsigned lower[] = {odd[word] ^ zero, odd[word + 1] ^ zero};
#pragma unroll
      for (int column = 0; column < COLUMN_TILES; column++)
        multiply(sums.tiles[tile][column], upper, lower, &operands.columns[column][word]);
      if constexpr (PRODUCT == AND) count_both(sums.set_bits[tile], upper, lower, all_set);
    }
}

// For signs, minus the misses. Under AND that lacks the filter's set bits, which the table has.
__device__ inline Sum score(const Sums& sums, int row, int group, int filter) {
  Sum sum = sums.tiles[row / 2][4 * group + filter / 2][row % 2 * 2 + filter % 2];
  if constexpr (PRODUCT == AND) return 2 * sum - sums.set_bits[row / 2][row % 2 * 2];
  return PRODUCT == XOR ? -sum : sum;
}

extern "C" __global__ void __launch_bounds__(32 * DOWN * ACROSS, RESIDENT)
    convolve(const Convolution job) {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned first_pixel = (blockIdx.x / BLOCKS_ACROSS * DOWN + warp / ACROSS) * 8 * ROWS;
  const unsigned first_group = (blockIdx.x % BLOCKS_ACROSS * ACROSS + warp % ACROSS) * GROUPS;
  if (first_pixel >= job.pixels.count || 32 * first_group >= FILTERS) return;

  // Rows past the batch's end work on its last pixel, and store nothing.
  auto number_of = [&](int row) { return first_pixel + 8 * row + lane / 4; };
  auto pixel_of = [&](int row) { return job.pixels[min(number_of(row), job.pixels.count - 1)]; };
  const int first_filter = 32 * first_group + 8 * (lane % 4);
  auto real_filters = [&](int group) {
    return WHOLE_TILES ? 8 : min(max(FILTERS - first_filter - 32 * group, 0), 8);
  };

  const Words* weights = job.weights + first_group * STAGES * 4 * 32 + lane;
  const unsigned* windows[ROWS];
  int kinds[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    windows[row] = job.windows.at(pixel_of(row));
    kinds[row] = PRODUCT == HALVES ? 0 : job.kinds[pixel_of(row).in_image];
  }
  auto load = [&](Operands& operands, int stage) {
#pragma unroll
    for (int row = 0; row < ROWS; row++)
      operands.rows[row] =
          load_run(windows[row], stage * STAGE_WORDS + lane % 4 * RUN, job.input_row);
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; tile++)
      operands.columns[tile] = weights[((tile / 4 * STAGES + stage) * 4 + tile % 4) * 32];
  };

  Sums sums = {};
  Operands ring[AHEAD];
#pragma unroll
  for (int slot = 0; slot < AHEAD && slot < STAGES; slot++) load(ring[slot], slot);
#pragma unroll 18
  for (int lap = 0; lap < STAGES; lap += AHEAD)
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) {
      if (lap + slot < STAGES) accumulate(sums, ring[slot], job.zero);
      if (lap + slot + AHEAD < STAGES) load(ring[slot], lap + slot + AHEAD);
    }

  // All loads come first: no load could pass a store that may hit the same buffer.
  Eight<Float> residuals[ROWS][GROUPS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const Float* residual = job.residual.at(pixel_of(row)) + first_filter;
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      if (ADDS_RESIDUAL && number_of(row) < job.pixels.count && real_filters(group))
        residuals[row][group] = *(const Eight<Float>*)(residual + 32 * group);
  }
  Run<float, 8> gains[GROUPS], biases[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    gains[group] = *(const Run<float, 8>*)(job.gain + first_filter + 32 * group);
    biases[group] = *(const Run<float, 8>*)(job.bias + first_filter + 32 * group);
  }

#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const bool stores = number_of(row) < job.pixels.count;
    const int* table = job.table + kinds[row] + first_filter;
    Float* floats = job.floats.at(pixel_of(row)) + first_filter;
    unsigned char* signs = (unsigned char*)job.signs.at(pixel_of(row)) + first_filter / 8;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const auto entries = *(const Run<int, 8>*)(table + 32 * group);
      Run<float, 8> y;
      unsigned negatives = 0;
#pragma unroll
      for (int i = 7; i >= 0; i--) {
        const Sum own = score(sums, row, group, i);
        const float sum = PRODUCT == HALVES ? own : 2 * own + entries[i];
        const float z = gains[group][i] * sum + biases[group][i];
        // Adding 0 turns -0, which counts as positive, into 0.
        y[i] = fmaxf(z, job.slope * z) + (ADDS_RESIDUAL ? residuals[row][group][i] : 0);
        const unsigned top = COMPARES_INTEGERS ? (int)own + entries[i] : __float_as_uint(y[i]);
        negatives = __funnelshift_l(top, negatives, 1);
      }
      if (WRITES_FLOATS && stores && real_filters(group))
        *(Eight<Float>*)(floats + 32 * group) = Eight<Float>::of(y);
      if (WRITES_SIGNS && stores && (WHOLE_TILES || 32 * (first_group + group) < FILTERS))
        signs[4 * group] = ~negatives & (1 << real_filters(group)) - 1;
    }
  }
}
