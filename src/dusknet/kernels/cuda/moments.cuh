// The sums that batch norm needs in training: of each filter's outputs, and of their squares.
// They are added in a fixed order, so results repeat exactly.
#pragma once
#include "hopper.cuh"

// One lane's share of its warp's sums. All of a block's tiles must have the same filters.
// Lane 4g + t computes filters 8t to 8t + 7 of each group of 32, and keeps the sums of filter 8t + g.
template <int GROUPS>
struct Moments {
  float sums[GROUPS][2] = {};

  // `parts` has the lane's sums over its own pixels, as [filter][values or squares].
  __device__ void add(int group, float (&parts)[8][2]) {
    // Each round swaps half of the filters with another lane that has the same t, and adds them.
#pragma unroll
    for (int round = 0; round < 3; round++) {
      const int half = 4 >> round;
      const bool keeps_upper = threadIdx.x / 4 & half;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (i >= 2 * half) continue;
        const float lower = parts[i / 2][i % 2], upper = parts[half + i / 2][i % 2];
        const float received = __shfl_xor_sync(~0u, keeps_upper ? lower : upper, 4 * half);
        parts[i / 2][i % 2] = (keeps_upper ? upper : lower) + received;
      }
    }
    sums[group][0] += parts[0][0], sums[group][1] += parts[0][1];
  }

  // Adds up the first WARPS warps' sums in `scratch`. All of those warps must call it together.
  // The sums of the values go to `out`, and those of the squares go `pitch` floats further on.
  template <int WARPS>
  __device__ void store(float* out, unsigned pitch, float* scratch) const {
    constexpr int FILTERS = 32 * GROUPS;
    const unsigned warp = threadIdx.x / 32, filter = threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++)
      scratch[(2 * warp + i % 2) * FILTERS + i / 2 * 32 + filter] = sums[i / 2][i % 2];
    sync_first_warps<WARPS>();
    for (unsigned i = threadIdx.x; i < 2 * FILTERS; i += 32 * WARPS) {
      float total = 0;
      for (int each = 0; each < WARPS; each++) total += scratch[2 * each * FILTERS + i];
      out[i / FILTERS * pitch + i % FILTERS] = total;
    }
  }
};
