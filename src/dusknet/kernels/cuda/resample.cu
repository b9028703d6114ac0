// A SIZE x SIZE max pool, then nearest-neighbour upsampling. A thread does 8 channels of one pixel.
// If Input is a float type and Output is Byte, it also quantises.
#include "int8.cuh"

struct ResampleArgs {
  Buffer<const Input> input;
  Buffer<Output> output;
  Pixels pixels;
  Divisor vec8s, repeats;
  int height, width, stride_y, stride_x, padding;
  Quantization quantization;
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
  const Quantization identity;
  const auto lowest = identity.quantize<Input>(largest);
#pragma unroll(SIZE <= 5 ? SIZE : 1)
  for (int ky = 0; ky < SIZE; ky++)
#pragma unroll
    for (int kx = 0; kx < SIZE; kx++) {
      auto x = lowest;
      if (top + ky < args.height && left + kx < args.width)
        x = *(const Packed8<Input>*)(args.input.at({pixel.image, top + ky, left + kx}) + first);
#pragma unroll
      for (int i = 0; i < 8; i++) largest[i] = fmaxf(largest[i], identity.dequantize(x, i));
    }
  *(Packed8<Output>*)(args.output.at(pixel) + first) = args.quantization.quantize<Output>(largest);
}
