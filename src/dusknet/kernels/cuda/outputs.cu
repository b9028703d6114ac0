// Copies up to MAX_OUTPUTS fp32 buffers, whose pixels are padded, into dense channels-last tensors.
#include "structs.cuh"

struct Copy {
  const float* from;
  float* to;
  Divisor channels;
  unsigned padding, count, first_block;
};

struct CopyArgs {
  Copy copies[MAX_OUTPUTS];
};

// A thread writes four values with one store, except at the end of a tensor.
extern "C" __global__ void copy_outputs(const CopyArgs args) {
  Copy copy = args.copies[0];
#pragma unroll
  for (int i = 1; i < MAX_OUTPUTS; i++)
    if (args.copies[i].count && blockIdx.x >= args.copies[i].first_block) copy = args.copies[i];
  const unsigned first = 4 * ((blockIdx.x - copy.first_block) * blockDim.x + threadIdx.x);
  auto load = [&](unsigned i) { return copy.from[i + copy.channels.divide(i) * copy.padding]; };
  if (first + 4 <= copy.count)
    *(Vec<float, 4>*)(copy.to + first) = {load(first), load(first + 1), load(first + 2),
                                          load(first + 3)};
  else
    for (unsigned i = first; i < copy.count; i++) copy.to[i] = load(i);
}
