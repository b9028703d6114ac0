// A CPU emulation of hopper.cuh. TMA loads and wgmmas complete at once, and nothing is swizzled.
#pragma once
#include "int8.cuh"

struct Barrier {
  unsigned char arrivals, pending, parity;
  int bytes;

  void init(unsigned count) { arrivals = pending = count, parity = bytes = 0; }
  void arrive() { pending--, complete_tx(0); }
  void arrive_expect_tx(unsigned count) { bytes += count, pending--; }
  void complete_tx(unsigned count) {
    if (!(bytes -= count) && !pending) pending = arrivals, parity ^= 1;
  }
  void wait(unsigned ended) {
    while (parity == ended) yield();
  }
};

// The encode functions in emulator.py pack these fields in the same order.
struct TensorMap {
  const unsigned short* data;
  long images, channels, height, width, image_step, row_step, column_step;
  long size, stride_y, stride_x, padding, pixels, depth, reserved[2];

  void prefetch() const {}
  void load_im2col(void* to, Barrier& barrier, int image, int row, int column, int channel, int ky,
                   int kx) const {
    auto out = (unsigned short*)to;
    for (int pixel = 0; pixel < pixels; pixel++) {
      const long y = row + ky, x = column + kx;
      const bool inside = image < images && y >= 0 && y < height && x >= 0 && x < width;
      const long at = image * image_step + y * row_step + x * column_step;
      for (int c = channel; c < channel + depth; c++) *out++ = inside && c < channels ? data[at + c] : 0;
      if ((column += stride_x) > width + padding - size) column = -padding, row += stride_y;
      if (row > height + padding - size) row = -padding, image++;
    }
    barrier.complete_tx(2 * pixels * depth);
  }

  // For weights, `channels` counts a filter's weights, and `pixels` counts a tile's filters.
  void load_weights(void* to, Barrier& barrier, int k, int group) const {
    for (int row = 0; row < pixels; row++) {
      const int filter = 32 * (group + row / 32) + row / 2 % 4 * 8 + row / 8 % 4 * 2 + row % 2;
      memcpy((unsigned short*)to + row * depth, data + filter * channels + k, 2 * depth);
    }
    barrier.complete_tx(2 * pixels * depth);
  }
};

inline void load_bulk(void* to, Barrier& barrier, const void* from, unsigned bytes) {
  memcpy(to, from, bytes), barrier.complete_tx(bytes);
}

template <int> void decrease_registers() {}
template <int> void increase_registers() {}
template <int WARPS> void sync_first_warps() {
  static unsigned arrivals;
  for (const unsigned end = (arrivals++ / (32 * WARPS) + 1) * 32 * WARPS; arrivals < end;) yield();
}

// A warp's lanes may have drifted apart while they waited for barriers, so each waits for its peer.
inline float __shfl_xor_sync(unsigned, float value, int mask) {
  static struct { unsigned count; float values[64]; } sent[MAX_THREADS];
  auto &own = sent[threadIdx.x], &peer = sent[threadIdx.x ^ mask];
  const unsigned turn = own.count++;
  own.values[turn % 64] = value;
  while (peer.count <= turn) yield();
  return peer.values[turn % 64];
}
inline unsigned get_warp_index() { return threadIdx.x / 32; }
inline bool elect_one() { return threadIdx.x % 32 == 0; }

template <class T> float multiply(T a, T b) { return float(a) * float(b); }
inline int multiply(BytePair a, BytePair b) { return dot_bytes(a.bits, b.bits); }

template <int depth, bool SWIZZLED_COLUMNS, class Sum, class T, int COUNT>
void wgmma_async(Sum (&sums)[COUNT], const T* rows, const T* columns) {
  const int g = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < COUNT; i++)
    for (int k = 0; k < depth; k++) {
      const int column = 2 * t + i % 2;
      const int at = SWIZZLED_COLUMNS ? column * depth + k : k / 8 * 64 + column * 8 + k % 8;
      sums[i] += multiply(rows[(g + i / 2 % 2 * 8) * depth + k], columns[i / 4 * 8 * depth + at]);
    }
}

template <class Sums> void fence_registers(Sums&) {}
inline void wgmma_fence() {}
// The two yields stop a lane from freeing a stage that other lanes have yet to read.
inline void wgmma_commit() { yield(); }
template <int> void wgmma_wait() { yield(); }
