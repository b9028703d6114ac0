// The activations that convolutions fuse. The macro ACTIVATION selects one at compile time.
#pragma once
#include "int8.cuh"

// `leaky` also covers relu (slope 0) and linear (slope 1). epilogue.cuh implements `head`.
enum class Activation { leaky, logistic, swish, mish, head };

__device__ inline float sigmoid(float z) { return fast_rcp(1 + fast_exp(-z)); }

__device__ inline float activate(float z, float slope) {
  if constexpr (Activation::ACTIVATION == Activation::logistic) return sigmoid(z);
  if constexpr (Activation::ACTIVATION == Activation::swish) {
    // An int8 epilogue is bound by the special function unit. tanh takes one of its instructions,
    // and sigmoid takes two. tanh is less exact, but its error is far below one level of a byte.
    const float half = z / 2;
    return IS_INT8<Output> ? half + half * fast_tanh(half) : z * sigmoid(z);
  }
  if constexpr (Activation::ACTIVATION == Activation::mish) {
    // With e = exp(z) and n = e(e + 2), tanh(softplus(z)) = n / (n + 2), which needs only one exp.
    const float e = fast_exp(fminf(z, 20)), n = e * (e + 2);
    return z * n * fast_rcp(n + 2);
  }
  return fmaxf(z, slope * z);
}
