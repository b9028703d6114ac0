// The binary implicit GEMM of conv_direct.cuh on Hopper's wgmma. A persistent block keeps its
// filters in shared memory. Each warpgroup loops over tiles of 64 pixels, holding their input
// windows in registers. While one warpgroup runs wgmma, the others load or run their epilogues.
// The weight layout is wgmma's unswizzled one: [block][K step][8 filters][16 bytes][filter][word].
#include "conv_direct.cuh"

static_assert(PRODUCT == AND && M_TILES == 1 && N_GROUPS % 2 == 0 && WARPS % 4 == 0);

constexpr int THREADS = 32 * WARPS, STEPS = STAGES * LOAD_WORDS / 2;  // A K step covers 256 bits.
constexpr int CHUNKS = STEPS * N_TILES * 16;  // A block's weights fill this many 16-byte chunks.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) convolve(const ConvArgs args) {
  const unsigned block_n = blockIdx.x % BLOCKS_N, block_m = blockIdx.x / BLOCKS_N;
  const unsigned blocks_m = gridDim.x / BLOCKS_N, warp = threadIdx.x / 32;
  uint4* weights = get_shared_memory();
  launch_dependents();
#pragma unroll
  for (int first = 0; first < CHUNKS; first += THREADS)
    if (const int chunk = first + threadIdx.x; chunk < CHUNKS)
      weights[chunk] = ((const uint4*)args.weights)[block_n * CHUNKS + chunk];
  sync_with_async_proxy();
  wait_for_previous_kernels();

  for (unsigned start = 64 * (warp / 4 * blocks_m + block_m); start < args.pixels.count;
       start += 16 * WARPS * blocks_m) {
    // Adding `start * zero` stops the compiler from hoisting the scales and biases out of the loop,
    // which would spill registers.
    Fragment fragment(args, start + warp % 4 * 16, block_n * N_GROUPS + start * args.zero);
    unsigned rows[STEPS][4];
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
      const Words upper = fragment.load(0, stage), lower = fragment.load(1, stage);
#pragma unroll
      for (int word = 0; word < LOAD_WORDS; word++) {
        // wgmma needs the two rows' words interleaved in registers. ptxas would repeat a plain copy
        // before every use. It cannot tell that XOR with `zero` is a copy, so it does that once.
        unsigned* pair = &rows[stage * LOAD_WORDS / 2 + word / 2][word % 2 * 2];
        pair[0] = upper[word] ^ args.zero, pair[1] = lower[word] ^ args.zero;
      }
    }
#pragma unroll
    for (auto& step : rows) {
      const unsigned upper[] = {step[0], step[2]}, lower[] = {step[1], step[3]};
      const unsigned all_set[] = {~0u, ~0u};
      mma_and_popc(fragment.popcounts[0], upper, lower, all_set);
    }
    wgmma_and_popc(fragment.sums[0], rows, weights);
    fragment.run_epilogue();
  }
}
