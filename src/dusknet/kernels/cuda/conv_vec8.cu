// Float convolutions in which a thread takes eight filters of one pixel.
// SIZE is the side of a depthwise window, or 0 where cuDNN has made the sums already.
#include "epilogue.cuh"

struct Convolution {
  Ending ending;
  Map<const Float> input;
  const float* weights;  // [octet][tap][filter]
  Divisor octets;        // to a pixel
  int height, width, row_stride, column_stride, padding;
};

extern "C" __global__ void convolve(const Convolution job) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, number = job.octets.into(thread);
  const unsigned first = 8 * (thread - number * job.octets.value);
  let_next_kernel_start();
  await_earlier_kernels();
  if (number >= job.ending.pixels.count) return;

  const Pixel pixel = job.ending.pixels[number];
  const auto shortcut = job.ending.shortcut(pixel, first);
  auto z = constants(job.ending.bias + first);
  if (SIZE == 0 && job.ending.has(first)) {
    const auto sums = *(const Eight<Float>*)(job.input.at(pixel) + first);
#pragma unroll
    for (int i = 0; i < 8; i++) z[i] += sums[i];
  }
#pragma unroll
  for (int down = 0; down < SIZE; down++)
#pragma unroll
    for (int across = 0; across < SIZE; across++) {
      const unsigned row = pixel.row * job.row_stride - job.padding + down;
      const unsigned column = pixel.column * job.column_stride - job.padding + across;
      Eight<Float> x = {};
      if (row < job.height && column < job.width && job.ending.has(first))
        x = *(const Eight<Float>*)(job.input.at({pixel.image, row, column}) + first);
      const auto weights = constants(job.weights + first * SIZE * SIZE + 8 * (down * SIZE + across));
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] += weights[i] * x[i];
    }
  job.ending.store(pixel, first, z, shortcut);
}
