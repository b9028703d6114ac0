// Asynchronous copies of 16 bytes from global to shared memory, in groups of up to COUNT a thread.
//
// `copy` starts the group's copy number `i`, which writes zeros instead unless `valid`. `commit`
// ends the group. `wait<N>` returns when at most N of the thread's groups are pending.
#pragma once
#include "ptx.cuh"

#if CAPABILITY >= 80

template <int COUNT> struct CopyQueue {
  __device__ void copy(int, uint4* to, const uint4* from, bool valid) {
    copy_async(to, from, valid);
  }
  __device__ void commit() { commit_copies(); }
  template <int PENDING> __device__ void wait() { wait_for_copies<PENDING>(); }
};

#else

// Turing has no cp.async. Its data wait in registers, which have room for one group.
template <int COUNT> struct CopyQueue {
  uint4 values[COUNT], *destinations[COUNT] = {};

  __device__ void copy(int i, uint4* to, const uint4* from, bool valid) {
    values[i] = valid ? __ldg(from) : uint4{};
    destinations[i] = to;
  }
  __device__ void commit() {}
  template <int PENDING> __device__ void wait() {
    static_assert(PENDING == 0);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (destinations[i]) *destinations[i] = values[i];
  }
};

#endif
