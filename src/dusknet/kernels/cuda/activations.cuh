// The activations that convolutions fuse. The macro ACTIVATION selects one at compile time.
#pragma once
#include "int8.cuh"

// `leaky` also covers relu (slope 0) and linear (slope 1). epilogue.cuh implements `head`.
enum class Activation { leaky, logistic, swish, mish, head };

__device__ inline float sigmoid(float z) { return fast_rcp(1 + fast_exp(-z)); }

// Returns z * sigmoid(2 * g), computed with tanh. An int8 epilogue is bound by the special function
// unit, on which tanh takes one instruction and sigmoid takes two. The hardware's tanh is less
// exact, but its error is far below one level of a byte.
__device__ inline float gate_with_tanh(float z, float g) {
  const float half = z / 2;
  return half + half * fast_tanh(g);
}

__device__ inline float swish(float z) {
  return IS_INT8<Output> ? gate_with_tanh(z, z / 2) : z * sigmoid(z);
}

__device__ inline float mish(float z) {
  if constexpr (IS_INT8<Output>) {
    // mish(z) is z * sigmoid(2 * g) for a smooth g(z), which this cubic approximates. It is a
    // minimax fit, and adds an error of at most 0.0016 to the result.
    return gate_with_tanh(z, ((0.00425527f * z + 0.0464599f) * z + 0.666652f) * z + 0.210750f);
  }
  // With e = exp(z) and n = e(e + 2), tanh(softplus(z)) = n / (n + 2), which needs only one exp.
  const float e = fast_exp(fminf(z, 20)), n = e * (e + 2);
  return z * n * fast_rcp(n + 2);
}

__device__ inline float activate(float z, float slope) {
  if constexpr (Activation::ACTIVATION == Activation::logistic) return sigmoid(z);
  if constexpr (Activation::ACTIVATION == Activation::swish) return swish(z);
  if constexpr (Activation::ACTIVATION == Activation::mish) return mish(z);
  return fmaxf(z, slope * z);
}
