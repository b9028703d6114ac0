// Making and pooling maps of signs. Float is the floats' type.
#include "structs.cuh"

struct Packing {
  Map<const Float> floats;
  Map<unsigned> signs;
  Pixels pixels;
  Divisor octets;  // to a pixel, spare ones included
  unsigned channels;
};

// A thread makes one byte, so that a warp reads neighbouring channels.
extern "C" __global__ void pack_signs(const Packing job) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned number = job.octets.into(thread), octet = thread - number * job.octets.value;
  if (number >= job.pixels.count) return;
  Pixel pixel = job.pixels[number];
  const Float* floats = job.floats.at(pixel);
  unsigned signs = 0;
#pragma unroll
  for (unsigned bit = 0, channel = 8 * octet; bit < 8; bit++, channel++)
    if (channel < job.channels && float(floats[channel * job.floats.channel]) >= 0)
      signs |= 1 << bit;
  ((unsigned char*)job.signs.at(pixel))[octet] = signs;
}

struct Pooling {
  Map<const unsigned> input;
  Map<unsigned> output;
  Pixels pixels;
  Divisor words;
  int height, width, size, row_stride, column_stride, before;
};

// The largest of some values is not negative if any of them is not.
extern "C" __global__ void pool_signs(const Pooling job) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned number = job.words.into(thread), word = thread - number * job.words.value;
  if (number >= job.pixels.count) return;
  Pixel pixel = job.pixels[number];
  int top = (int)pixel.row * job.row_stride - job.before;
  int left = (int)pixel.column * job.column_stride - job.before;
  unsigned any = 0;
  for (int row = max(top, 0); row < min(top + job.size, job.height); row++)
    for (int column = max(left, 0); column < min(left + job.size, job.width); column++)
      any |= job.input.at({pixel.image, (unsigned)row, (unsigned)column})[word];
  job.output.at(pixel)[word] = any;
}
