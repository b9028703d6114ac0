// A CPU emulation of hopper.cuh. TMA loads and wgmmas complete at once, and nothing is swizzled.
#pragma once
#include "structs.cuh"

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

// encode_im2col_tensor_map in emulator.py packs these fields in the same order.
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
};

inline void load_bulk(void* to, Barrier& barrier, const void* from, unsigned bytes) {
  memcpy(to, from, bytes), barrier.complete_tx(bytes);
}

template <int> void decrease_registers() {}
template <int> void increase_registers() {}
inline unsigned get_warp_index() { return threadIdx.x / 32; }
inline bool elect_one() { return threadIdx.x % 32 == 0; }

template <int depth, class T, int COUNT>
void wgmma_async(float (&sums)[COUNT], const T* rows, const T* columns) {
  const int g = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < COUNT; i++)
    for (int k = 0; k < depth; k++)
      sums[i] += float(rows[(g + i / 2 % 2 * 8) * depth + k]) *
                 float(columns[i / 4 * 8 * depth + k / 8 * 64 + (2 * t + i % 2) * 8 + k % 8]);
}

template <class Sums> void fence_registers(Sums&) {}
inline void wgmma_fence() {}
// The two yields stop a lane from freeing a stage that other lanes have yet to read.
inline void wgmma_commit() { yield(); }
template <int> void wgmma_wait() { yield(); }
