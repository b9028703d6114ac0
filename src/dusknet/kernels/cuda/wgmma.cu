// Binary convolution by Hopper's wgmma. A block keeps its filters whole in shared memory, and its
// warpgroups stride over the pixels, 64 at a time, holding their whole windows in registers. While
// one multiplies, the others load or finish.
//
// The weights lie as [block][step][column tile][half][column][word]: wgmma's unswizzled layout.
#include "conv_direct.cuh"

static_assert(PRODUCT == AND && ROW_TILES == 1 && GROUPS % 2 == 0 && WARPS % 4 == 0);

constexpr int THREADS = 32 * WARPS, STEPS = STAGES * RUN / 2;  // a step is 256 bits deep
constexpr int QUADS = STEPS * COLUMN_TILES * 16;              // of 16 bytes, in a block's filters

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) convolve(const Convolution job) {
  const unsigned across = blockIdx.x % BLOCKS_ACROSS, down = blockIdx.x / BLOCKS_ACROSS;
  const unsigned blocks_down = gridDim.x / BLOCKS_ACROSS, warp = threadIdx.x / 32;
  uint4* filters = shared_memory();
#pragma unroll
  for (int first = 0; first < QUADS; first += THREADS)
    if (const int quad = first + threadIdx.x; quad < QUADS)
      filters[quad] = ((const uint4*)job.weights)[across * QUADS + quad];
  share_with_tensor_cores();

  for (unsigned start = 64 * (warp / 4 * blocks_down + down); start < job.pixels.count;
       start += 16 * WARPS * blocks_down) {
    // The zero keeps every filter's constants from being hoisted into registers, which would spill.
    Tile tile(job, start + warp % 4 * 16, across * GROUPS + start * job.zero);
    unsigned rows[STEPS][4];
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
      const Words upper = tile.load(0, stage), lower = tile.load(1, stage);
#pragma unroll
      for (int word = 0; word < RUN; word++) {
        unsigned* pair = &rows[stage * RUN / 2 + word / 2][word % 2 * 2];
        pair[0] = upper[word] ^ job.zero, pair[1] = lower[word] ^ job.zero;  // see mma.cu
      }
    }
#pragma unroll
    for (auto& step : rows) {
      const unsigned upper[] = {step[0], step[2]}, lower[] = {step[1], step[3]};
      const unsigned all_set[] = {~0u, ~0u};
      count_both(tile.set_bits[0], upper, lower, all_set);
    }
    count_both_as_warpgroup(tile.sums[0], rows, filters);
    tile.finish();
  }
}
