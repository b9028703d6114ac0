// A CPU emulation of ptx.cuh and of CUDA's built-ins. A block's threads run as cooperative fibers.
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

template <class To, class From> To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) {
  return high << by | low >> (32 - by);
}
inline float fp16_to_float(unsigned short bits) { return bit_cast<_Float16>(bits); }
inline unsigned pack_fp16x2(float low, float high) {
  return bit_cast<unsigned short>((_Float16)low) | bit_cast<unsigned short>((_Float16)high) << 16;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; i++) {
    const unsigned byte = selector >> 4 * i & 7;
    word |= ((byte < 4 ? low : high) >> byte % 4 * 8 & 255) << 8 * i;
  }
  return word;
}
inline unsigned pack_bytes(const float* x) {
  unsigned word = 0;
  for (int i = 0; i < 4; i++) word |= (unsigned)fminf(fmaxf(x[i], 0), 255) << 8 * i;
  return word;
}

struct alignas(16) uint4 { unsigned words[4]; };
inline uint4 __ldg(const uint4* address) { return *address; }
inline unsigned keep_in_register(unsigned value) { return value; }
inline void prefetch(const void*) {}
inline float fast_exp(float x) { return expf(x); }
inline float fast_rcp(float x) { return 1 / x; }
inline float fast_tanh(float x) { return tanhf(x); }
inline void launch_dependents() {}
inline void wait_for_previous_kernels() {}
inline unsigned atomicAdd(unsigned* total, unsigned more) { return (*total += more) - more; }

constexpr int MAX_THREADS = 1024;
static ucontext_t scheduler, fibers[MAX_THREADS];
static bool finished[MAX_THREADS];
static std::function<void()> kernel;
static std::vector<uint4> shared;
// Each thread's groups of asynchronous copies. The last group is not yet committed.
static std::vector<std::vector<std::pair<uint4*, uint4>>> pending_copies[MAX_THREADS];

// Lets every other thread of the block run until its own next yield, and then returns.
inline void yield() { swapcontext(&fibers[threadIdx.x], &scheduler); }
inline void sync_with_async_proxy() { yield(); }
inline void __syncthreads() { yield(); }
inline bool __syncthreads_or(bool own) {
  static bool votes[MAX_THREADS], any;
  votes[threadIdx.x] = own;
  yield();
  if (threadIdx.x == 0) any = memchr(votes, true, blockDim.x);
  return any;
}
inline float __shfl_up_sync(unsigned, float own, unsigned lanes) {
  static float values[MAX_THREADS];
  values[threadIdx.x] = own;
  yield();
  const float other = values[threadIdx.x - (threadIdx.x % 32 < lanes ? 0 : lanes)];
  yield();
  return other;
}
inline uint4* get_shared_memory() { return shared.data(); }

inline void launch(unsigned blocks, unsigned threads, unsigned bytes, std::function<void()> call) {
  static char stacks[MAX_THREADS][1 << 14];
  kernel = call, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    shared.assign(bytes / 16, {~0u, ~0u, ~0u, ~0u});  // These are NaNs in every float type.
    for (int thread = 0; thread < threads; thread++) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof stacks[thread]};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { kernel(), finished[threadIdx.x] = true; }, 0);
      finished[thread] = false, pending_copies[thread] = {{}};
    }
    while (memchr(finished, false, threads))
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
  }
}

template <class Sum, class Dot>
void emulate_mma(Sum (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* column,
                 Dot dot) {
  static struct { unsigned rows[16][8], columns[8][8]; } operands[MAX_THREADS / 32];
  auto& [rows, columns] = operands[threadIdx.x / 32];
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int word = 0; word < 2; word++) {
    rows[g][2 * t + word] = upper[word], rows[g + 8][2 * t + word] = lower[word];
    columns[g][2 * t + word] = column[word];
  }
  yield();
  for (int i = 0; i < 4; i++)
    for (int word = 0; word < 8; word++)
      sums[i] += dot(rows[g + i / 2 * 8][word], columns[2 * t + i % 2][word]);
  yield();
}

template <class... Operands> void mma_and_popc(Operands&&... operands) {
  emulate_mma(operands..., [](unsigned a, unsigned b) { return __builtin_popcount(a & b); });
}
template <class... Operands> void mma_xor_popc(Operands&&... operands) {
  emulate_mma(operands..., [](unsigned a, unsigned b) { return __builtin_popcount(a ^ b); });
}
template <class... Operands> void mma_fp16(Operands&&... operands) {
  emulate_mma(operands..., [](unsigned a, unsigned b) {
    return fp16_to_float(a) * fp16_to_float(b) + fp16_to_float(a >> 16) * fp16_to_float(b >> 16);
  });
}
template <class... Operands> void mma_bf16(Operands&&... operands) {
  emulate_mma(operands..., [](unsigned a, unsigned b) {
    return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
           __uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000);
  });
}

inline int dot_bytes(unsigned a, unsigned b) {
  return a ? (int)(a & 255) * (signed char)b + dot_bytes(a >> 8, b >> 8) : 0;
}
template <class... Operands> void mma_int8(Operands&&... operands) {
  emulate_mma(operands..., dot_bytes);
}

inline void load_matrices(unsigned (&words)[4], const void* row) {
  static uint4 rows[MAX_THREADS];
  rows[threadIdx.x] = *(const uint4*)row;
  yield();
  const uint4* own = rows + threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4;
  for (int i = 0; i < 4; i++) words[i] = own[8 * i].words[threadIdx.x % 4];
  yield();
}

// A copy fills its destination with NaNs at once, and with the data as late as cp.async may.
inline void copy_async(uint4* to, const uint4* from, bool valid) {
  if (to < shared.data() || to >= shared.data() + shared.size()) __builtin_trap();
  memset(to, 0xff, sizeof *to);
  pending_copies[threadIdx.x].back().push_back({to, valid ? *from : uint4{}});
}
inline void commit_copies() { pending_copies[threadIdx.x].emplace_back(); }
template <int PENDING> void wait_for_copies() {
  auto& groups = pending_copies[threadIdx.x];
  for (; groups.size() > PENDING + 1; groups.erase(groups.begin()))
    for (auto [to, value] : groups.front()) *to = value;
}

template <int TILES, int STEPS>
void wgmma_and_popc(int (&sums)[TILES][4], unsigned (&rows)[STEPS][4], const uint4* tiles) {
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (auto& step : rows)
    for (int tile = 0; tile < TILES; tile++, tiles += 16) {
      const unsigned upper[] = {step[0], step[2]}, lower[] = {step[1], step[3]};
      const unsigned column[] = {tiles[g].words[t], tiles[8 + g].words[t]};
      mma_and_popc(sums[tile], upper, lower, column);
    }
}
