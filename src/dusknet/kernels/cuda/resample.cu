// Max pooling by a window of SIZE, then upsampling. A thread takes eight channels of one pixel.
#include "structs.cuh"

struct Resampling {
  Map<const Float> input;
  Map<Float> output;
  Pixels pixels;
  Divisor octets, repeats;
  int height, width, row_stride, column_stride, before;
};

extern "C" __global__ void resample(const Resampling job) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, number = job.octets.into(thread);
  const unsigned first = 8 * (thread - number * job.octets.value);
  let_next_kernel_start();
  await_earlier_kernels();
  if (number >= job.pixels.count) return;

  const Pixel pixel = job.pixels[number];
  const unsigned top = job.repeats.into(pixel.row) * job.row_stride - job.before;
  const unsigned left = job.repeats.into(pixel.column) * job.column_stride - job.before;
  Run<float, 8> largest;
#pragma unroll
  for (int i = 0; i < 8; i++) largest[i] = __uint_as_float(0xff800000);  // minus infinity
  const auto nothing = Eight<Float>::of(largest);
#pragma unroll(SIZE <= 5 ? SIZE : 1)
  for (int down = 0; down < SIZE; down++)
#pragma unroll
    for (int across = 0; across < SIZE; across++) {
      auto x = nothing;
      if (top + down < job.height && left + across < job.width)
        x = *(const Eight<Float>*)(job.input.at({pixel.image, top + down, left + across}) + first);
#pragma unroll
      for (int i = 0; i < 8; i++) largest[i] = fmaxf(largest[i], x[i]);
    }
  *(Eight<Float>*)(job.output.at(pixel) + first) = Eight<Float>::of(largest);
}
