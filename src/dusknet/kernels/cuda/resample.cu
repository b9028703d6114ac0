// A SIZE x SIZE max pool, then nearest-neighbour upsampling. A thread does 8 channels of one pixel.
#include "structs.cuh"

struct ResampleArgs {
  Buffer<const Float> input;
  Buffer<Float> output;
  Pixels pixels;
  Divisor vec8s, repeats;
  int height, width, stride_y, stride_x, padding;
};

extern "C" __global__ void resample(const ResampleArgs args) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, index = args.vec8s.divide(thread);
  const unsigned first = 8 * (thread - index * args.vec8s.value);
  launch_dependents();
  wait_for_previous_kernels();
  if (index >= args.pixels.count) return;

  const Pixel pixel = args.pixels[index];
  const unsigned top = args.repeats.divide(pixel.row) * args.stride_y - args.padding;
  const unsigned left = args.repeats.divide(pixel.column) * args.stride_x - args.padding;
  Vec<float, 8> largest;
#pragma unroll
  for (int i = 0; i < 8; i++) largest[i] = __uint_as_float(0xff800000);  // -infinity
  const auto lowest = Packed8<Float>::pack(largest);
#pragma unroll(SIZE <= 5 ? SIZE : 1)
  for (int ky = 0; ky < SIZE; ky++)
#pragma unroll
    for (int kx = 0; kx < SIZE; kx++) {
      auto x = lowest;
      if (top + ky < args.height && left + kx < args.width)
        x = *(const Packed8<Float>*)(args.input.at({pixel.image, top + ky, left + kx}) + first);
#pragma unroll
      for (int i = 0; i < 8; i++) largest[i] = fmaxf(largest[i], x[i]);
    }
  *(Packed8<Float>*)(args.output.at(pixel) + first) = Packed8<Float>::pack(largest);
}
