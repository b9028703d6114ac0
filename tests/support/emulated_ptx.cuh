// Stands in for ptx.cuh and for CUDA itself. A block's threads are fibers that take turns.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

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

struct alignas(16) uint4 { unsigned words[4]; };
inline uint4 __ldg(const uint4* address) { return *address; }
inline void prefetch(const void*) {}
inline float exponential(float x) { return expf(x); }
inline float reciprocal(float x) { return 1 / x; }
inline void let_next_kernel_start() {}
inline void await_earlier_kernels() {}
inline unsigned atomicAdd(unsigned* total, unsigned more) { return (*total += more) - more; }

constexpr int MOST_THREADS = 1024;
static ucontext_t scheduler, fibers[MOST_THREADS];
static bool finished[MOST_THREADS];
static std::function<void()> kernel;
static std::vector<uint4> shared;

// Every other thread of the block takes a turn before this returns.
inline void wait() { swapcontext(&fibers[threadIdx.x], &scheduler); }
inline void share_with_tensor_cores() { wait(); }
inline void __syncthreads() { wait(); }
inline bool __syncthreads_or(bool own) {
  static bool of_each[MOST_THREADS], any;
  of_each[threadIdx.x] = own;
  wait();
  if (threadIdx.x == 0) any = memchr(of_each, true, blockDim.x);
  return any;
}
inline uint4* shared_memory() { return shared.data(); }

inline void launch(unsigned blocks, unsigned threads, unsigned bytes, std::function<void()> call) {
  static char stacks[MOST_THREADS][1 << 14];
  kernel = call, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    shared.assign(bytes / 16, {});
    for (int thread = 0; thread < threads; thread++) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof stacks[thread]};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { kernel(), finished[threadIdx.x] = true; }, 0);
      finished[thread] = false;
    }
    while (memchr(finished, false, threads))
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
  }
}

template <class Sum, class Dot>
void product(Sum (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* column,
             Dot dot) {
  static struct { unsigned rows[16][8], columns[8][8]; } of_each_warp[MOST_THREADS / 32];
  auto& [rows, columns] = of_each_warp[threadIdx.x / 32];
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int word = 0; word < 2; word++) {
    rows[g][2 * t + word] = upper[word], rows[g + 8][2 * t + word] = lower[word];
    columns[g][2 * t + word] = column[word];
  }
  wait();
  for (int i = 0; i < 4; i++)
    for (int word = 0; word < 8; word++)
      sums[i] += dot(rows[g + i / 2 * 8][word], columns[2 * t + i % 2][word]);
  wait();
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

template <int TILES, int STEPS>
void count_both_as_warpgroup(int (&sums)[TILES][4], unsigned (&rows)[STEPS][4], const uint4* tiles) {
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (auto& step : rows)
    for (int tile = 0; tile < TILES; tile++, tiles += 16) {
      const unsigned upper[] = {step[0], step[2]}, lower[] = {step[1], step[3]};
      const unsigned column[] = {tiles[g].words[t], tiles[8 + g].words[t]};
      count_both(sums[tile], upper, lower, column);
    }
}
