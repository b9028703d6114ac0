// What follows a float convolution's sums, eight filters of a pixel at a time: the activation, the
// shortcut and the stores. ending.py has the struct's twin, and defines:
//   Float, Output    the types of the maps that are read, and of the one that is written
//   CURVE, WRITES_FLOATS, ADDS_RESIDUAL, WRITES_SIGNS
//   OVERHANGS        whether the kernel also comes with octets that hold no filter
#pragma once
#include "activations.cuh"
#include "structs.cuh"

struct Ending {
  Map<const Float> residual;  // may be `floats` itself
  Map<Output> floats;
  Map<unsigned> signs;
  const float* bias;
  const float* blend;  // [octet][a, b or c][filter]
  Pixels pixels;
  unsigned filters;
  float slope;

  __device__ bool has(unsigned first_filter) const { return !OVERHANGS || first_filter < filters; }

  __device__ Eight<Float> shortcut(Pixel pixel, unsigned first_filter) const {
    if (!ADDS_RESIDUAL || !has(first_filter)) return {};
    return *(const Eight<Float>*)(residual.at(pixel) + first_filter);
  }

  // `z` includes the bias.
  __device__ void store(Pixel pixel, unsigned first_filter, Run<float, 8> z,
                        const Eight<Float>& shortcut) const {
    if constexpr (Curve::CURVE == Curve::blend) {
      const float* own = blend + 3 * first_filter;
      const auto a = constants(own), b = constants(own + 8), c = constants(own + 16);
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = a[i] * sigmoid(z[i]) + (b[i] * z[i] + c[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = activated(z[i], slope);
    }
    unsigned set = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (ADDS_RESIDUAL) z[i] += shortcut[i];
      set |= (z[i] >= 0 && first_filter + i < filters) << i;
    }
    if (WRITES_FLOATS && has(first_filter))
      *(Eight<Output>*)(floats.at(pixel) + first_filter) = Eight<Output>::of(z);
    if (WRITES_SIGNS && has(first_filter / 32 * 32))
      ((unsigned char*)signs.at(pixel))[first_filter / 8] = set;
  }
};
