// The activations of an epilogue, in float32.
//
// They use the hardware's exponential and reciprocal. Those are a few units of the last place off,
// but always the same few, so all plans still give the same bits.
#pragma once

#include "common/types.cuh"

enum class Activation { none, silu, gelu, gelu_tanh };

// value / (1 + 2^power)
__device__ inline float damped(float value, float power) {
  return __fmul_rn(value, rough_reciprocal(__fadd_rn(1, rough_exp2(power))));
}

// The share of a normal distribution above `size`, which is from 0 to 10, to within 2^-22. The
// polynomial is a minimax fit of its logarithm. It takes half the instructions of erff.
__device__ inline float normal_tail(float size) {
  constexpr float kTerms[] = {-6.47758076e-4f, 7.72404391e-3f, -5.29267378e-2f,
                              -0.459082723f,   -1.15111685f,   -1};
  float power = 1.77552338e-5f;
#pragma unroll
  for (const float term : kTerms) power = __fmaf_rn(power, size, term);
  return rough_exp2(power);
}

template <Activation kKind>
__device__ inline float activated(float value) {
  [[maybe_unused]] constexpr float kLog2E = 1.44269504f;
  if constexpr (kKind == Activation::none) {
    return value;
  } else if constexpr (kKind == Activation::silu) {
    return damped(value, __fmul_rn(value, -kLog2E));
  } else if constexpr (kKind == Activation::gelu_tanh) {
    // (1 + tanh(y)) / 2 is 1 / (1 + e^(-2y)).
    constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = 0.044715f * kLinear;
    return damped(value, __fmul_rn(value, __fmaf_rn(__fmul_rn(value, value), kCubic, kLinear)));
  } else {
    const float size = fminf(fabsf(value), 10);
    return __fmaf_rn(-size, normal_tail(size), value < 0 ? 0 : value);
  }
}
