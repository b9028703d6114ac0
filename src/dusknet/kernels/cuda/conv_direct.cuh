// The code that conv_direct_mma.cu and conv_direct_wgmma.cu share. They run binary convolutions and
// the fp16 first layer as an implicit GEMM: M is the output pixels, N the filters, and K the 32-bit
// words of an input window. The input is channels-last, and a border of zeros provides its padding.
//
// A dot product may take its terms in any order, so each lane loads consecutive words straight from
// global memory, and the host permutes the weights along K to match. The host also permutes N, so
// that each lane accumulates eight adjacent filters: one byte of packed bits, or 16 bytes of fp16.
//
// conv_direct.py defines macros for the fields of its Tile, for the epilogue, and for:
//   PRODUCT               how to multiply: AND or XOR (then a popcount) for packed bits, or FP16
//   BITS_AFFINE           whether a batch norm lies between the output and its packed bits
//   SIZE, WORDS, FILTERS  the kernel size, the words per input pixel, and the number of filters
#pragma once
#include "activations.cuh"
#include "int8.cuh"

enum Product { AND, XOR, FP16 };

constexpr int ROW_WORDS = SIZE * WORDS, WINDOW_WORDS = SIZE * ROW_WORDS;
constexpr int STAGE_WORDS = 4 * LOAD_WORDS, STAGES = (WINDOW_WORDS + STAGE_WORDS - 1) / STAGE_WORDS;
// A lane works on ROWS output pixels, and on N_TILES tiles of eight filters.
constexpr int ROWS = 2 * M_TILES, N_TILES = 4 * N_GROUPS;
constexpr int BLOCKS_N = (FILTERS + 32 * N_GROUPS - 1) / (32 * N_GROUPS);
constexpr bool WHOLE_TILES = FILTERS % (32 * N_GROUPS) == 0;
constexpr bool INTEGER_THRESHOLD = PRODUCT != FP16 && !WRITES_OUT && !ADDS_RESIDUAL;
constexpr bool MEMORY_BOUND = WINDOW_WORDS < 64;

using Sum = Conditional<PRODUCT == FP16, float, int>::Type;
using Words = Vec<unsigned, LOAD_WORDS>;

struct ConvArgs {
  Buffer<const unsigned> windows;   // The top left word of each output pixel's input window.
  Buffer<const Residual> residual;  // The residual may alias `out`.
  Buffer<Output> out;
  Buffer<unsigned> out_bits;
  const Words* weights;
  const int* table_offsets;  // The offset of each output pixel's row in `table`.
  // If INTEGER_THRESHOLD, `table` has the highest mismatch count at which each filter outputs 1.
  // Otherwise it holds each filter's dot product at zero mismatches. See xnor_tables.py.
  const int* table;
  const float *mean, *magnitude;  // With ROUNDS_SUMS, a sum becomes fp16(magnitude * sum) - mean.
  const float *scale, *bias;
  const float *bits_scale, *bits_bias;  // With BITS_AFFINE, these apply before the signs are taken.
  Pixels pixels;
  unsigned input_row_words;
  float slope, slope_after_add;
  unsigned zero;  // Always 0. The kernels use it to block harmful compiler optimisations.
  Quantization out_quantization;  // A first layer may write bytes.
};

// One lane's fragment of a warp's output tile: its input addresses, accumulators and epilogue.
struct Fragment {
  const ConvArgs& args;
  const unsigned first_pixel, first_group;
  const unsigned lane = threadIdx.x % 32;
  const int first_filter = 32 * first_group + 8 * (lane % 4);
  const unsigned* windows[ROWS];
  unsigned table_offsets[ROWS];
  Sum sums[M_TILES][N_TILES][4] = {};
  int popcounts[M_TILES][4] = {};  // Each input window's count of set bits, if PRODUCT is AND.

  __device__ Fragment(const ConvArgs& args, unsigned first_pixel, unsigned first_group)
      : args(args), first_pixel(first_pixel), first_group(first_group) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      windows[row] = args.windows.at(pixel(row));
      table_offsets[row] = PRODUCT == FP16 ? 0 : args.table_offsets[pixel(row).in_image];
#pragma unroll
      for (int group = 0; group < N_GROUPS; group++)
        if (ADDS_RESIDUAL && MEMORY_BOUND && count_filters(group))
          prefetch(args.residual.at(pixel(row)) + first_filter + 32 * group);
    }
  }

  // To save a branch, tile rows past the end of the batch compute and store the last pixel again.
  // With a residual they skip the store: the residual may alias `out`, and would be added twice.
  __device__ unsigned index(int row) const { return first_pixel + 8 * row + lane / 4; }
  __device__ bool may_store(int row) const {
    return !ADDS_RESIDUAL || index(row) < args.pixels.count;
  }
  __device__ Pixel pixel(int row) const {
    return args.pixels[min(index(row), args.pixels.count - 1)];
  }
  __device__ int count_filters(int group) const {
    return WHOLE_TILES ? 8 : min(max(FILTERS - first_filter - 32 * group, 0), 8);
  }

  // Loads this lane's input words for one stage of K. Words past the window's end read as 0.
  __device__ Words load(int row, int stage) const {
    auto at = [&](unsigned word) {
      return windows[row] + (word / ROW_WORDS * args.input_row_words + word % ROW_WORDS);
    };
    const unsigned first = stage * STAGE_WORDS + lane % 4 * LOAD_WORDS;
    Words words = {};
    if constexpr (WORDS % LOAD_WORDS == 0) {
      if (WINDOW_WORDS % STAGE_WORDS == 0 || first < WINDOW_WORDS) words = *(const Words*)at(first);
    } else {
#pragma unroll
      for (int i = 0; i < LOAD_WORDS; i++)
        if (first + i < WINDOW_WORDS) words[i] = *at(first + i);
    }
    return words;
  }

  // Returns the dot product for FP16, and the negated mismatch count for packed bits. With AND the
  // result is too large by the filter's popcount. The host has adjusted `table` to cancel that.
  __device__ Sum read_sum(int row, int group, int filter) const {
    Sum sum = sums[row / 2][4 * group + filter / 2][row % 2 * 2 + filter % 2];
    if constexpr (PRODUCT == AND) return 2 * sum - popcounts[row / 2][row % 2 * 2];
    return PRODUCT == XOR ? -sum : sum;
  }

  __device__ void run_epilogue() const {
    Output* out[ROWS];
    unsigned char* out_bits[ROWS];
    // Load all residuals first: the compiler cannot move a load above a store that may alias it.
    Packed8<Residual> residuals[ROWS][N_GROUPS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      out[row] = args.out.at(pixel(row)) + first_filter;
      out_bits[row] = (unsigned char*)args.out_bits.at(pixel(row)) + first_filter / 8;
      const Residual* residual = args.residual.at(pixel(row)) + first_filter;
#pragma unroll
      for (int group = 0; group < N_GROUPS; group++)
        if (ADDS_RESIDUAL && may_store(row) && count_filters(group))
          residuals[row][group] = *(const Packed8<Residual>*)(residual + 32 * group);
    }
#pragma unroll
    for (int group = 0; group < N_GROUPS; group++)
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        activate_and_store(row, group, residuals[row][group], out[row], out_bits[row]);
  }

  __device__ void activate_and_store(int row, int group, const Packed8<Residual>& residual,
                                     Output* out, unsigned char* out_bits) const {
    const auto entries = load_const8(args.table + (table_offsets[row] + first_filter) + 32 * group);
    Vec<float, 8> y;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const Sum sum = read_sum(row, group, i);
      y[i] = PRODUCT == FP16 ? sum : 2 * sum + entries[i];
    }
    if constexpr (ROUNDS_SUMS) y = round_sums(group, y);
    const auto scale = load_for_group(args.scale, group), bias = load_for_group(args.bias, group);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      y[i] = activate(scale[i] * y[i] + bias[i], args.slope);
      if (ADDS_RESIDUAL) y[i] += residual[i];
      if (ACTIVATES_SUM) y[i] = fmaxf(y[i], args.slope_after_add * y[i]);
    }
    const auto to_pack = BITS_AFFINE ? apply_bits_affine(group, y) : y;
    unsigned negatives = 0;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
      // Adding 0 turns -0 into +0, whose sign bit is clear.
      const unsigned word = INTEGER_THRESHOLD ? (int)read_sum(row, group, i) + entries[i]
                                              : __float_as_uint(to_pack[i] + 0.0f);
      negatives = __funnelshift_l(word, negatives, 1);  // Append the sign bit to `negatives`.
    }
    if (WRITES_OUT && may_store(row) && count_filters(group))
      *(Packed8<Output>*)(out + 32 * group) = args.out_quantization.quantize<Output>(y);
    if (WRITES_BITS && may_store(row) && (WHOLE_TILES || 32 * (first_group + group) < FILTERS))
      out_bits[4 * group] = ~negatives & (1 << count_filters(group)) - 1;
  }

  __device__ Vec<float, 8> round_sums(int group, Vec<float, 8> z) const {
    if constexpr (PRODUCT != FP16) {
      const auto magnitude = load_for_group(args.magnitude, group);
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] *= magnitude[i];
    }
    const auto rounded = Packed8<Half>::pack(z);
    const auto mean = load_for_group(args.mean, group);
#pragma unroll
    for (int i = 0; i < 8; i++) z[i] = rounded[i] - mean[i];
    return z;
  }

  __device__ Vec<float, 8> apply_bits_affine(int group, Vec<float, 8> y) const {
    const auto scale = load_for_group(args.bits_scale, group);
    const auto bias = load_for_group(args.bits_bias, group);
    const auto rounded = Packed8<Half>::pack(y);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = scale[i] * (ROUNDS_SUMS ? rounded[i] : y[i]) + bias[i];
    return y;
  }

  __device__ Vec<float, 8> load_for_group(const float* by_filter, int group) const {
    return load_const8(by_filter + first_filter + 32 * group);
  }
};
