// The activations of a gated layer, in float32.
//
// They use the hardware's exponential and reciprocal. Those are a few units of the last place off,
// but always the same few, so all plans still give the same bits.
#pragma once

#include "common/types.cuh"

enum class Gate { none, silu, gelu, gelu_tanh };

// value / (1 + 2^power)
__device__ inline float damped(float value, float power) {
  return __fmul_rn(value, rough_reciprocal(__fadd_rn(1, rough_exp2(power))));
}

template <Gate kKind>
__device__ inline float activated(float value) {
  constexpr float kLog2E = 1.44269504f;
  if constexpr (kKind == Gate::silu) {
    return damped(value, __fmul_rn(value, -kLog2E));
  } else if constexpr (kKind == Gate::gelu_tanh) {
    // (1 + tanh(y)) / 2 is 1 / (1 + e^(-2y)).
    constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = 0.044715f * kLinear;
    return damped(value, __fmul_rn(value, __fmaf_rn(__fmul_rn(value, value), kCubic, kLinear)));
  } else {
    const float half = __fmul_rn(value, 0.5f);
    return __fmaf_rn(half, erff(__fmul_rn(value, 0.707106781f)), half);
  }
}
