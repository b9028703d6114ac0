// The fused epilogue of the float and int8 convolutions. For eight adjacent filters of one pixel, it
// applies the activation, adds the residual, and stores floats or bytes, packed bits, or both.
// epilogue.py defines the types Input, Residual and Output, and the upper-case switches.
#pragma once
#include "activations.cuh"
#include "int8.cuh"

using Sum = Conditional<IS_INT8<Input>, int, float>::Type;

struct Epilogue {
  Buffer<const Residual> residual;  // The residual may alias `out`.
  Buffer<Output> out;
  Buffer<unsigned> out_bits;
  // With SCALES_SUMS, the sums start from 0 or from what cancels an int8 input's zero point, and
  // `scale` and `bias` apply afterwards. Otherwise the sums start from the bias.
  const Sum* initial_sums;
  const float* mean;  // With ROUNDS_SUMS, this is subtracted from the sums once they are rounded.
  const float *scale, *bias;
  // A detection head's activation is a * sigmoid(z) + b * z + c, with coefficients for each filter.
  const float* head;  // [filter / 8][a, b or c][filter % 8]
  Pixels pixels;
  unsigned filters;
  float slope, slope_after_add;
  Quantization residual_quantization, out_quantization;

  __device__ bool has_filter(unsigned filter) const { return !CHECKS_FILTERS || filter < filters; }

  __device__ Packed8<Residual> load_residual(Pixel pixel, unsigned first_filter) const {
    if (!ADDS_RESIDUAL || !has_filter(first_filter)) return {};
    return *(const Packed8<Residual>*)(residual.at(pixel) + first_filter);
  }

  __device__ Vec<float, 8> to_floats(unsigned first_filter, const Vec<Sum, 8>& sums) const {
    Vec<float, 8> z;
#pragma unroll
    for (int i = 0; i < 8; i++) z[i] = sums[i];
    if constexpr (ROUNDS_SUMS) {
      const auto rounded = Packed8<Half>::pack(z);
      const auto means = load_const8(mean + first_filter);
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = rounded[i] - means[i];
    }
    if constexpr (SCALES_SUMS) {
      const auto a = load_const8(scale + first_filter), b = load_const8(bias + first_filter);
#pragma unroll
      for (int i = 0; i < 8; i++) z[i] = a[i] * z[i] + b[i];
    }
    return z;
  }

  // Applies the epilogue to `z`, the convolution's output with the bias already added.
  __device__ void activate_and_store(Pixel pixel, unsigned first_filter, Vec<float, 8> z,
                                     const Packed8<Residual>& addend) const {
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
      if (ADDS_RESIDUAL) z[i] += residual_quantization.dequantize(addend, i);
      if (ACTIVATES_SUM) z[i] = fmaxf(z[i], slope_after_add * z[i]);
      bits |= (z[i] >= 0 && first_filter + i < filters) << i;
    }
    if (WRITES_OUT && has_filter(first_filter))
      *(Packed8<Output>*)(out.at(pixel) + first_filter) = out_quantization.quantize<Output>(z);
    if (WRITES_BITS && has_filter(first_filter / 32 * 32))
      ((unsigned char*)out_bits.at(pixel))[first_filter / 8] = bits;
  }
};
