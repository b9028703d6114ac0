// The activations that convolutions fuse. CURVE names one, as filters.py does.
#pragma once
#include "ptx.cuh"

enum class Curve { none, logistic, swish, mish, blend };

__device__ inline float sigmoid(float z) { return reciprocal(1 + exponential(-z)); }

__device__ inline float activated(float z, float slope) {
  if constexpr (Curve::CURVE == Curve::logistic) return sigmoid(z);
  if constexpr (Curve::CURVE == Curve::swish) return z * sigmoid(z);
  if constexpr (Curve::CURVE == Curve::mish) {
    // tanh(softplus(z)) = n / (n + 2) for n = e(e + 2): one exponential and one division.
    const float e = exponential(fminf(z, 20)), n = e * (e + 2);
    return z * n * reciprocal(n + 2);
  }
  return fmaxf(z, slope * z);
}
