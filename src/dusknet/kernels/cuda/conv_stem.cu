// An fp16 first layer and the POOL x POOL max pool of stride 2 that follows it, on mma.sync. The
// convolution's own output, which is usually a network's largest tensor, never reaches memory.
//
// A warp keeps 32 filters in registers, and walks down a strip of 16 columns in steps of two rows.
// Lane 4g + t holds columns 2g and 2g + 1, so a 2x2 pool stays within a lane. A 3x3 pool also takes
// the row above, which is carried along, and the column to the left, from the neighbouring lanes.
// No step of the epilogue reverses the order of two values, so it can run after the pool.
//
// The input has four channels per pixel, and a border of zeros provides its padding. Along K, a
// slice is four adjacent pixels of one kernel row. conv_stem.py defines the macros.
#include "epilogue.cuh"

constexpr int SLICES = (SIZE + 3) / 4;
// Adjacent windows of the pool share OVERLAP columns. The lanes with g < OVERLAP only supply those.
constexpr int OVERLAP = POOL - 2, STRIP_WIDTH = 8 - OVERLAP;
constexpr int INPUT_ROWS = SIZE + STRIDE;  // A step's two rows of the convolution read this many.
// Consecutive steps read some of the same input rows. To load those only once, a step can carry
// unfinished sums to the next. That gains nothing for a small window, and it makes the compiler
// spill registers if the stride is 1 or the GPU is older than Hopper.
constexpr bool CARRIES_SUMS = SIZE > 3 && STRIDE == 2 && CAPABILITY >= 90;
constexpr int CARRIED_ROWS = CARRIES_SUMS ? SIZE - STRIDE : 0;  // These are already in the sums.
// A step's input rows add to this many rows of the convolution.
constexpr int SUM_ROWS = CARRIES_SUMS ? (INPUT_ROWS - 1) / STRIDE + 1 : 2;

using Words = Vec<unsigned, 2>;

struct InputRow {
  Words left[SLICES], right[SLICES];  // These are the windows of a lane's two columns.
};

struct ConvArgs {
  Epilogue epilogue;
  Buffer<const Words> input;  // This includes the border. The strides count pixels.
  const Words* weights;       // [32 filters][kernel row][slice][8 filters][lane]
  Divisor groups;             // The number of groups of 32 filters.
  Pixels tiles;               // A tile is a strip of `tile_rows` pooled rows, for one group.
  int tile_rows, pooled_height;
  int input_height, height, width;  // `height` and `width` are those of the convolution's output.
};

extern "C" __global__ void __launch_bounds__(THREADS) convolve(const ConvArgs args) {
  const unsigned warp = (blockIdx.x * THREADS + threadIdx.x) / 32, index = args.groups.divide(warp);
  const int group = warp - index * args.groups.value, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  launch_dependents();
  Words weights[SIZE][SLICES][4];
#pragma unroll
  for (int i = 0; i < SIZE * SLICES * 4; i++)
    weights[i / 4 / SLICES][i / 4 % SLICES][i % 4] =
        args.weights[(group * SIZE * SLICES * 4 + i) * 32 + threadIdx.x % 32];
  const int first_filter = 32 * group + 8 * t;
  const auto bias =
      SCALES_SUMS ? Vec<float, 8>{} : load_const8(args.epilogue.initial_sums + first_filter);
  wait_for_previous_kernels();
  if (index >= args.tiles.count) return;

  const Pixel tile = args.tiles[index];
  const int first_row = tile.row * args.tile_rows;
  const int end_row = min(first_row + args.tile_rows, args.pooled_height);
  const int column = tile.column * STRIP_WIDTH + g - OVERLAP;
  // A column beyond the edge repeats the nearest one, which leaves the maximum as it is.
  auto find_window = [&](int x) {
    return args.input.at({tile.image, 0, (unsigned)min(max(x, 0), args.width - 1) * STRIDE + t});
  };
  const Words *left = find_window(2 * column), *right = find_window(2 * column + 1);
  auto load_row = [&](int y) {
    const unsigned offset = min(y, args.input_height - 1) * args.input.row;
    InputRow loaded;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      loaded.left[slice] = (left + offset)[4 * slice];
      loaded.right[slice] = (right + offset)[4 * slice];
    }
    return loaded;
  };
  float sums[SUM_ROWS][4][4] = {};
  // Adds a step's input row `y` to each row of the convolution whose window covers it.
  auto accumulate = [&](const InputRow& input, int y) {
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int i = 0; i < SUM_ROWS; i++)
        if (const int ky = y - i * STRIDE; ky >= 0 && ky < SIZE)
#pragma unroll
          for (int n = 0; n < 4; n++)
            mma_fp16(sums[i][n], input.left[slice].values, input.right[slice].values,
                     weights[ky][slice][n].values);
  };

  const int start_row = max(first_row - OVERLAP, 0);
  InputRow inputs[INPUT_ROWS];
#pragma unroll
  for (int y = 0; y < INPUT_ROWS; y++) {
    inputs[y] = load_row(2 * STRIDE * start_row + y);
    if (y < CARRIED_ROWS) accumulate(inputs[y], y);
  }
  Vec<float, 8> above;
#pragma unroll
  for (int i = 0; i < 8; i++) above[i] = __uint_as_float(0xff800000);  // -infinity
#pragma unroll 1
  for (int row = start_row; row < end_row; row++) {
#pragma unroll
    for (int y = CARRIED_ROWS; y < INPUT_ROWS; y++) {
      accumulate(inputs[y], y);
      inputs[y] = load_row(2 * STRIDE * (row + 1) + y);  // Load a step ahead, to hide the latency.
    }

    Vec<float, 8> z;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      auto pool_row = [&](const float* sum) {
        const float own = fmaxf(sum[0], sum[2]);
        return OVERLAP ? fmaxf(own, __shfl_up_sync(~0u, sum[2], 4)) : own;
      };
      const float first = pool_row(sums[0][i / 2] + i % 2);
      const float second = pool_row(sums[1][i / 2] + i % 2);
      z[i] = fmaxf(fmaxf(above[i], first), 2 * row + 1 < args.height ? second : first) + bias[i];
      if (OVERLAP) above[i] = second;
    }
    if (row >= first_row && g >= OVERLAP && 2 * column < args.width)
      args.epilogue.activate_and_store({tile.image, (unsigned)row, (unsigned)column}, first_filter,
                                       args.epilogue.to_floats(first_filter, z), {});
    // The first two rows of sums are finished, so the others move up.
#pragma unroll
    for (int i = 0; i < SUM_ROWS; i++)
#pragma unroll
      for (int j = 0; j < 16; j++)
        sums[i][j / 4][j % 4] = i + 2 < SUM_ROWS ? sums[i + 2][j / 4][j % 4] : 0;
  }
}
