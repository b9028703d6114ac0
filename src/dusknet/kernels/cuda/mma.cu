// Convolution by mma.sync. Operands go straight from L1 to registers, with no shared memory and no
// barrier. The weights lie as [group][stage][column tile][lane].
#include "conv_direct.cuh"

struct Operands {
  Words rows[ROWS], columns[COLUMN_TILES];
};

template <class S>
__device__ inline void multiply(S (&sums)[4], const unsigned* upper, const unsigned* lower,
                                const unsigned* column) {
  if constexpr (PRODUCT == HALVES) multiply_halves(sums, upper, lower, column);
  else if constexpr (PRODUCT == AND) count_both(sums, upper, lower, column);
  else count_different(sums, upper, lower, column);
}

__device__ inline void accumulate(Tile& tile, const Operands& operands) {
  const unsigned all_set[] = {~0u, ~0u}, zero = tile.job.zero;
#pragma unroll
  for (int word = 0; word < RUN; word += 2)
#pragma unroll
    for (int pair = 0; pair < ROW_TILES; pair++) {
      // The instruction wants the rows' words interleaved. ptxas repeats plain moves before every
      // product, but does an XOR that it cannot see through once.
      const Words &even = operands.rows[2 * pair], &odd = operands.rows[2 * pair + 1];
      const unsigned upper[] = {even[word] ^ zero, even[word + 1] ^ zero};
      const unsigned lower[] = {odd[word] ^ zero, odd[word + 1] ^ zero};
#pragma unroll
      for (int column = 0; column < COLUMN_TILES; column++)
        multiply(tile.sums[pair][column], upper, lower, &operands.columns[column][word]);
      if constexpr (PRODUCT == AND) count_both(tile.set_bits[pair], upper, lower, all_set);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) convolve(const Convolution job) {
  const unsigned first_pixel = (blockIdx.x / BLOCKS_ACROSS * WARPS + threadIdx.x / 32) * 8 * ROWS;
  const unsigned first_group = blockIdx.x % BLOCKS_ACROSS * GROUPS;
  if (first_pixel >= job.pixels.count) return;

  Tile tile(job, first_pixel, first_group);
  const Words* weights = job.weights + first_group * STAGES * 4 * 32 + tile.lane;
  auto load = [&](Operands& operands, int stage) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) operands.rows[row] = tile.load(row, stage);
#pragma unroll
    for (int column = 0; column < COLUMN_TILES; column++)
      operands.columns[column] = weights[((column / 4 * STAGES + stage) * 4 + column % 4) * 32];
  };

  Operands ring[AHEAD];
#pragma unroll
  for (int slot = 0; slot < AHEAD && slot < STAGES; slot++) load(ring[slot], slot);
#pragma unroll 18
  for (int lap = 0; lap < STAGES; lap += AHEAD)
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) {
      if (lap + slot < STAGES) accumulate(tile, ring[slot]);
      if (lap + slot + AHEAD < STAGES) load(ring[slot], lap + slot + AHEAD);
    }
  tile.finish();
}
