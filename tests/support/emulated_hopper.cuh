// Stands in for hopper.cuh. Copies and products are done at once, and nothing is swizzled.
#pragma once
#include "structs.cuh"

struct Barrier {
  unsigned char arrivals, missing, parity;
  int bytes;

  void prepare(unsigned count) { arrivals = missing = count, parity = bytes = 0; }
  void arrive() { missing--, land(0); }
  void announce(unsigned count) { bytes += count, missing--; }
  void land(unsigned count) {
    if (!(bytes -= count) && !missing) missing = arrivals, parity ^= 1;
  }
  void await(unsigned ended) {
    while (parity == ended) wait();
  }
};

// As emulator.describe_windows fills it.
struct Windows {
  const unsigned short* origin;
  long images, channels, height, width, image_step, row_step, column_step;
  long size, row_stride, column_stride, padding, pixels, depth, spare[2];

  void prefetch() const {}
  void copy(void* to, Barrier& landed, int image, int row, int column, int channel, int down,
            int across) const {
    auto out = (unsigned short*)to;
    for (int pixel = 0; pixel < pixels; pixel++) {
      const long y = row + down, x = column + across;
      const bool inside = image < images && y >= 0 && y < height && x >= 0 && x < width;
      const long at = image * image_step + y * row_step + x * column_step;
      for (int c = channel; c < channel + depth; c++) *out++ = inside && c < channels ? origin[at + c] : 0;
      if ((column += column_stride) > width + padding - size) column = -padding, row += row_stride;
      if (row > height + padding - size) row = -padding, image++;
    }
    landed.land(2 * pixels * depth);
  }
};

inline void copy_bytes(void* to, Barrier& landed, const void* from, unsigned bytes) {
  memcpy(to, from, bytes), landed.land(bytes);
}

template <int> void give_up_registers() {}
template <int> void take_registers() {}
inline unsigned own_warp() { return threadIdx.x / 32; }
inline bool is_elected() { return threadIdx.x % 32 == 0; }

template <int depth, class T, int COUNT>
void start_product(float (&sums)[COUNT], const T* rows, const T* columns) {
  const int g = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < COUNT; i++)
    for (int k = 0; k < depth; k++)
      sums[i] += float(rows[(g + i / 2 % 2 * 8) * depth + k]) *
                 float(columns[i / 4 * 8 * depth + k / 8 * 64 + (2 * t + i % 2) * 8 + k % 8]);
}

template <class Sums> void pin(Sums&) {}
inline void open_products() {}
inline void close_products() { wait(); }  // so that no lane frees a stage that others have yet to read
template <int> void await_products() { wait(); }
