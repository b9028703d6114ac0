// The activations that convolutions fuse. The macro ACTIVATION selects one at compile time.
#pragma once
#include "ptx.cuh"

// `leaky` also covers relu (slope 0) and linear (slope 1). epilogue.cuh implements `head`.
enum class Activation { leaky, logistic, swish, mish, head };

__device__ inline float sigmoid(float z) { return fast_rcp(1 + fast_exp(-z)); }

__device__ inline float activate(float z, float slope) {
  if constexpr (Activation::ACTIVATION == Activation::logistic) return sigmoid(z);
  if constexpr (Activation::ACTIVATION == Activation::swish) return z * sigmoid(z);
  if constexpr (Activation::ACTIVATION == Activation::mish) {
    // With e = exp(z) and n = e(e + 2), tanh(softplus(z)) = n / (n + 2), which needs only one exp.
    const float e = fast_exp(fminf(z, 20)), n = e * (e + 2);
    return z * n * fast_rcp(n + 2);
  }
  return fmaxf(z, slope * z);
}
