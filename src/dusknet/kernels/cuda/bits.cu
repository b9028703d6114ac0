// Packs floats of type Float into one bit each (set where x >= 0), and max-pools packed bits.
#include "structs.cuh"

struct PackArgs {
  Buffer<const Float> input;
  Buffer<unsigned> out_bits;
  Pixels pixels;
  Divisor bytes;  // The number of output bytes per pixel, rounded up to whole 32-bit words.
  unsigned channels;
};

// Each thread packs eight channels into one byte, so that a warp reads adjacent channels.
extern "C" __global__ void pack_bits(const PackArgs args) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned index = args.bytes.divide(thread), byte = thread - index * args.bytes.value;
  if (index >= args.pixels.count) return;
  Pixel pixel = args.pixels[index];
  const Float* x = args.input.at(pixel);
  unsigned bits = 0;
#pragma unroll
  for (unsigned bit = 0, channel = 8 * byte; bit < 8; bit++, channel++)
    if (channel < args.channels && float(x[channel * args.input.channel]) >= 0) bits |= 1 << bit;
  ((unsigned char*)args.out_bits.at(pixel))[byte] = bits;
}

struct PoolArgs {
  Buffer<const unsigned> input;
  Buffer<unsigned> output;
  Pixels pixels;
  Divisor words;
  int height, width, size, stride_y, stride_x, padding;
};

// Max pooling of packed bits is a bitwise OR: a maximum is >= 0 exactly when any of its inputs is.
extern "C" __global__ void pool_bits(const PoolArgs args) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned index = args.words.divide(thread), word = thread - index * args.words.value;
  if (index >= args.pixels.count) return;
  Pixel pixel = args.pixels[index];
  int top = (int)pixel.row * args.stride_y - args.padding;
  int left = (int)pixel.column * args.stride_x - args.padding;
  unsigned any = 0;
  for (int row = max(top, 0); row < min(top + args.size, args.height); row++)
    for (int column = max(left, 0); column < min(left + args.size, args.width); column++)
      any |= args.input.at({pixel.image, (unsigned)row, (unsigned)column})[word];
  args.output.at(pixel)[word] = any;
}
