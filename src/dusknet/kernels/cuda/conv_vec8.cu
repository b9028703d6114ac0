// A convolution in which each thread computes eight adjacent filters (a vec8) of one pixel.
// With SIZE > 0 it is a direct depthwise convolution of that kernel size, followed by the epilogue.
// With SIZE == 0 the input is the output of cuDNN's convolution, and only the epilogue runs.
#include "epilogue.cuh"

struct ConvArgs {
  Epilogue epilogue;
  Buffer<const Input> input;
  const Sum* weights;  // [filter / 8][tap][filter % 8]
  Divisor vec8s;       // The number of threads per pixel, each with eight filters.
  int height, width, stride_y, stride_x, padding;
};

extern "C" __global__ void convolve(const ConvArgs args) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, index = args.vec8s.divide(thread);
  const unsigned first = 8 * (thread - index * args.vec8s.value);
  launch_dependents();
  wait_for_previous_kernels();
  if (index >= args.epilogue.pixels.count) return;

  const Pixel pixel = args.epilogue.pixels[index];
  const auto residual = args.epilogue.load_residual(pixel, first);
  auto z = load_const8(args.epilogue.initial_sums + first);
  if (SIZE == 0 && args.epilogue.has_filter(first)) {
    const auto sums = *(const Packed8<Input>*)(args.input.at(pixel) + first);
#pragma unroll
    for (int i = 0; i < 8; i++) z[i] += sums[i];
  }
#pragma unroll
  for (int ky = 0; ky < SIZE; ky++)
#pragma unroll
    for (int kx = 0; kx < SIZE; kx++) {
      const unsigned row = pixel.row * args.stride_y - args.padding + ky;
      const unsigned column = pixel.column * args.stride_x - args.padding + kx;
      Packed8<Input> x = {};
      if (row < args.height && column < args.width && args.epilogue.has_filter(first))
        x = *(const Packed8<Input>*)(args.input.at({pixel.image, row, column}) + first);
      const auto weights = load_const8(args.weights + first * SIZE * SIZE + 8 * (ky * SIZE + kx));
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] += weights[i] * x[i];
    }
  args.epilogue.activate_and_store(pixel, first, args.epilogue.to_floats(first, z), residual);
}
