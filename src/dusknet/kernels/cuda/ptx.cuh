// Every line of PTX that the kernels use. The tests swap this file for one that runs on a CPU.
#pragma once

// The three products of a 16-row by an 8-column tile, each 32 bytes deep. Lane 4g + t brings two
// words each of row g (`upper`), row g + 8 (`lower`) and column g, and holds columns 2t and 2t + 1
// of both rows in `sums`.

__device__ inline void count_both(int (&sums)[4], const unsigned* upper, const unsigned* lower,
                                  const unsigned* column) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]));
#endif
}

__device__ inline void count_different(int (&sums)[4], const unsigned* upper, const unsigned* lower,
                                       const unsigned* column) {
#pragma unroll
  for (int part = 0; part < 4; part++) {
    int half = part % 2, word = part / 2;
    asm("mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.xor.popc {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])
        : "r"((half ? lower : upper)[word]), "r"(column[word]));
  }
}

__device__ inline void multiply_halves(float (&sums)[4], const unsigned* upper,
                                       const unsigned* lower, const unsigned* column) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]));
#else
#pragma unroll
  for (int word = 0; word < 2; word++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[word]), "r"(lower[word]), "r"(column[word]));
#endif
}

// NVRTC comes without cuda_fp16.h.

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned to_halves(float low, float high) {
  unsigned both;
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(both)
      : "f"(low), "f"(high));
  return both;
}
