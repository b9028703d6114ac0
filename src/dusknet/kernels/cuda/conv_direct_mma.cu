// The implicit GEMM of conv_direct.cuh on mma.sync. Each warp computes one tile. It loads both
// operands into registers LOOKAHEAD stages ahead, so it needs no shared memory and no barrier.
// The weight layout is [group of 32 filters][stage][tile of 8 filters][lane].
#include "conv_direct.cuh"

struct Operands {
  Words rows[ROWS], columns[N_TILES];
};

template <class S>
__device__ inline void mma(S (&sums)[4], const unsigned* upper, const unsigned* lower,
                           const unsigned* column) {
  if constexpr (PRODUCT == FP16) mma_fp16(sums, upper, lower, column);
  else if constexpr (PRODUCT == AND) mma_and_popc(sums, upper, lower, column);
  else mma_xor_popc(sums, upper, lower, column);
}

__device__ inline void accumulate(Fragment& fragment, const Operands& operands) {
  const unsigned all_set[] = {~0u, ~0u}, zero = fragment.args.zero;
#pragma unroll
  for (int word = 0; word < LOAD_WORDS; word += 2)
#pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      // mma.sync needs the two rows' words interleaved in registers. ptxas would repeat a plain
      // copy before every mma. It cannot tell that XOR with `zero` is a copy, so it does that once.
      const Words &even = operands.rows[2 * m], &odd = operands.rows[2 * m + 1];
      const unsigned upper[] = {even[word] ^ zero, even[word + 1] ^ zero};
      const unsigned lower[] = {odd[word] ^ zero, odd[word + 1] ^ zero};
#pragma unroll
      for (int n = 0; n < N_TILES; n++)
        mma(fragment.sums[m][n], upper, lower, &operands.columns[n][word]);
      if constexpr (PRODUCT == AND) mma_and_popc(fragment.popcounts[m], upper, lower, all_set);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    convolve(const ConvArgs args) {
  const unsigned first_pixel = (blockIdx.x / BLOCKS_N * WARPS + threadIdx.x / 32) * 8 * ROWS;
  const unsigned first_group = blockIdx.x % BLOCKS_N * N_GROUPS;
  launch_dependents();

  Fragment fragment(args, first_pixel, first_group);
  const Words* weights = args.weights + first_group * STAGES * 4 * 32 + fragment.lane;
  auto load_input = [&](Operands& operands, int stage) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) operands.rows[row] = fragment.load(row, stage);
  };
  auto load_weights = [&](Operands& operands, int stage) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
      operands.columns[n] = weights[((n / 4 * STAGES + stage) * 4 + n % 4) * 32];
  };

  // The first weights load while the previous layer is still running.
  Operands ring[LOOKAHEAD];
#pragma unroll
  for (int i = 0; i < LOOKAHEAD && i < STAGES; i++) load_weights(ring[i], i);
  wait_for_previous_kernels();
  if (first_pixel >= args.pixels.count) return;
#pragma unroll
  for (int i = 0; i < LOOKAHEAD && i < STAGES; i++) load_input(ring[i], i);
#pragma unroll 18
  for (int stage = 0; stage < STAGES; stage += LOOKAHEAD)
#pragma unroll
    for (int i = 0; i < LOOKAHEAD; i++) {
      if (stage + i < STAGES) accumulate(fragment, ring[i]);
      if (const int ahead = stage + i + LOOKAHEAD; ahead < STAGES) {
        load_input(ring[i], ahead);
        load_weights(ring[i], ahead);
      }
    }
  fragment.run_epilogue();
}
