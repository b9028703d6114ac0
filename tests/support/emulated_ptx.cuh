// Stands in for ptx.cuh and for CUDA itself. A warp's lanes are fibers that take turns.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __launch_bounds__(...)

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) {
  return high << by | low >> (32 - by);
}
inline float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned to_halves(float low, float high) {
  return same_bits<unsigned short>((_Float16)low) | same_bits<unsigned short>((_Float16)high) << 16;
}

static ucontext_t scheduler, lanes[32];
static std::function<void()> kernel;
static int finished;

inline void wait_for_the_warp() { swapcontext(&lanes[threadIdx.x % 32], &scheduler); }

inline void launch(unsigned blocks, unsigned threads, std::function<void()> call) {
  static char stacks[32][1 << 16];
  kernel = call, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (unsigned first = 0; first < threads; first += 32) {
      for (int lane = 0; lane < 32; lane++) {
        getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {.ss_sp = stacks[lane], .ss_size = sizeof stacks[lane]};
        lanes[lane].uc_link = &scheduler;
        makecontext(&lanes[lane], [] { kernel(), finished++; }, 0);
      }
      for (finished = 0; !finished;)
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
          swapcontext(&scheduler, &lanes[threadIdx.x % 32]);
      if (finished != 32) __builtin_trap();  // the others wait for a lane that has left
    }
}

template <class Sum, class Dot>
void product(Sum (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* column,
             Dot dot) {
  static unsigned rows[16][8], columns[8][8];
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int word = 0; word < 2; word++) {
    rows[g][2 * t + word] = upper[word], rows[g + 8][2 * t + word] = lower[word];
    columns[g][2 * t + word] = column[word];
  }
  wait_for_the_warp();
  for (int i = 0; i < 4; i++)
    for (int word = 0; word < 8; word++)
      sums[i] += dot(rows[g + i / 2 * 8][word], columns[2 * t + i % 2][word]);
  wait_for_the_warp();
}

template <class... Operands> void count_both(Operands&&... operands) {
  product(operands..., [](unsigned a, unsigned b) { return __builtin_popcount(a & b); });
}
template <class... Operands> void count_different(Operands&&... operands) {
  product(operands..., [](unsigned a, unsigned b) { return __builtin_popcount(a ^ b); });
}
template <class... Operands> void multiply_halves(Operands&&... operands) {
  product(operands..., [](unsigned a, unsigned b) {
    return from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
  });
}
