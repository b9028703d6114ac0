// The fused epilogue of the float convolutions. For eight adjacent filters of one pixel, it applies
// the activation, adds the residual, and stores floats, packed bits or both. epilogue.py defines
// the input type Float, the output type Output, and the upper-case switches.
#pragma once
#include "activations.cuh"
#include "structs.cuh"

struct Epilogue {
  Buffer<const Float> residual;  // The residual may alias `out`.
  Buffer<Output> out;
  Buffer<unsigned> out_bits;
  const float* bias;
  // A detection head's activation is a * sigmoid(z) + b * z + c, with coefficients for each filter.
  const float* head;  // [filter / 8][a, b or c][filter % 8]
  Pixels pixels;
  unsigned filters;
  float slope, slope_after_add;

  __device__ bool has_filter(unsigned filter) const { return !CHECKS_FILTERS || filter < filters; }

  __device__ Packed8<Float> load_residual(Pixel pixel, unsigned first_filter) const {
    if (!ADDS_RESIDUAL || !has_filter(first_filter)) return {};
    return *(const Packed8<Float>*)(residual.at(pixel) + first_filter);
  }

  // Applies the epilogue to `z`, the convolution's output with the bias already added.
  __device__ void activate_and_store(Pixel pixel, unsigned first_filter, Vec<float, 8> z,
                                     const Packed8<Float>& addend) const {
    if constexpr (Activation::ACTIVATION == Activation::head) {
      const float* abc = head + 3 * first_filter;
      const auto a = load_const8(abc), b = load_const8(abc + 8), c = load_const8(abc + 16);
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = a[i] * sigmoid(z[i]) + (b[i] * z[i] + c[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = activate(z[i], slope);
    }
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (ADDS_RESIDUAL) z[i] += addend[i];
      if (ACTIVATES_SUM) z[i] = fmaxf(z[i], slope_after_add * z[i]);
      bits |= (z[i] >= 0 && first_filter + i < filters) << i;
    }
    if (WRITES_FLOATS && has_filter(first_filter))
      *(Packed8<Output>*)(out.at(pixel) + first_filter) = Packed8<Output>::pack(z);
    if (WRITES_BITS && has_filter(first_filter / 32 * 32))
      ((unsigned char*)out_bits.at(pixel))[first_filter / 8] = bits;
  }
};
