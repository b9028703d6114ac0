// Filling a network's input, whose pixels are four halves. Float is the type of the given floats.
#include "structs.cuh"

struct Input {
  Map<Half> map;
  Pixels pixels;
  unsigned channels;

  template <class Value> __device__ void fill(Value value) const {
    const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= pixels.count) return;
    const Pixel pixel = pixels[number];
    float v[4];
#pragma unroll
    for (unsigned channel = 0; channel < 4; channel++)
      v[channel] = channel < channels ? value(pixel, channel) : 0;
    *(Run<unsigned, 2>*)map.at(pixel) = {Half::pair(v[0], v[1]), Half::pair(v[2], v[3])};
  }
};

struct Loading {
  Input input;
  Map<const Float> floats;
};

extern "C" __global__ void load_images(const Loading job) {
  job.input.fill([&](Pixel pixel, unsigned channel) {
    return float(job.floats.at(pixel)[(unsigned long long)channel * job.floats.channel]);
  });
}

// One axis of an image, and where it lies in the input.
struct Axis {
  int size, start, fitted;
  float scale;

  __device__ bool covers(int place) const { return place >= start && place < start + fitted; }
  template <class Value> __device__ float blend(int place, Value value) const {
    const float exact = scale * (place - start);
    const int before = min((int)exact, size - 1);
    const float share = exact - before;
    return (1 - share) * value(before) + share * value(min(before + 1, size - 1));
  }
};

struct Fitting {
  Input input;
  const unsigned char* bytes;  // [row][column][channel]
  Axis down, across;
  float background;
};

extern "C" __global__ void fit_image(const Fitting job) {
  job.input.fill([&](Pixel pixel, unsigned channel) {
    if (!job.down.covers(pixel.row) || !job.across.covers(pixel.column)) return job.background;
    return job.down.blend(pixel.row, [&](int row) {
      return job.across.blend(pixel.column, [&](unsigned column) {
        return job.bytes[(row * job.across.size + column) * job.input.channels + channel];
      });
    }) / 255;
  });
}
