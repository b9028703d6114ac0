// Fills the network's input buffer, whose pixels are four fp16 channels. A thread writes one pixel.
#include "structs.cuh"

struct Input {
  Buffer<Half> buffer;
  Pixels pixels;
  unsigned channels;

  template <class Value> __device__ void fill(Value value) const {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= pixels.count) return;
    const Pixel pixel = pixels[index];
    float v[4];
#pragma unroll
    for (unsigned channel = 0; channel < 4; channel++)
      v[channel] = channel < channels ? value(pixel, channel) : 0;
    *(Vec<unsigned, 2>*)buffer.at(pixel) = {Half::pack(v[0], v[1]), Half::pack(v[2], v[3])};
  }
};

struct LoadArgs {
  Input input;
  Buffer<const Float> source;
};

extern "C" __global__ void load_images(const LoadArgs args) {
  args.input.fill([&](Pixel pixel, unsigned channel) {
    return float(args.source.at(pixel)[(unsigned long long)channel * args.source.channel]);
  });
}

// One axis of a bilinear resize: `size` source pixels become `resized` pixels, placed at `start`.
struct Axis {
  int size, start, resized;
  float scale;

  __device__ bool covers(int i) const { return i >= start && i < start + resized; }
  template <class Value> __device__ float interpolate(int i, Value value) const {
    const float exact = scale * (i - start);
    const int before = min((int)exact, size - 1);
    const float fraction = exact - before;
    return (1 - fraction) * value(before) + fraction * value(min(before + 1, size - 1));
  }
};

struct Source {
  const unsigned char* bytes;  // [row][column][channel]
  Axis y, x;
};

struct ResizeArgs {
  Input input;
  float background;
  Source sources[MAX_IMAGES];
};

// __grid_constant__ lets a thread index `sources` without first copying the arguments.
extern "C" __global__ void resize_images(const __grid_constant__ ResizeArgs args) {
  args.input.fill([&](Pixel pixel, unsigned channel) {
    const Source source = args.sources[pixel.image];
    if (!source.y.covers(pixel.row) || !source.x.covers(pixel.column)) return args.background;
    return source.y.interpolate(pixel.row, [&](int row) {
      return source.x.interpolate(pixel.column, [&](unsigned column) {
        return source.bytes[(row * source.x.size + column) * args.input.channels + channel];
      });
    }) / 255;
  });
}
