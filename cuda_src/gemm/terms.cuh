// The call that every GEMM kernel is given, and the arithmetic of its epilogue:
//
//   out[m, n] = cast(float(sum over k of x[m, k] * w[n, k]) * w_scale[n] * x_scale[m] + bias[n])
//
// A row of x and out is a "token"; a row of w, which is a column of out, is a "channel". The
// kernels move TokenTerms and ChannelTerms about without looking inside, so a new term of
// lttune/core/call.py needs a change to this file alone.
#pragma once

#include "common/types.cuh"

constexpr Dtype kOutDtype = Dtype::OUT_DTYPE;
constexpr bool kOutIsHalf = kOutDtype == Dtype::float16 || kOutDtype == Dtype::bfloat16;

// Strides count elements, and 0 repeats one value.
struct Term {
  uint64_t data;  // An address, a number's bits, or 0 if the term is absent.
  int64_t stride, group_stride;
  int is_number;
  Dtype dtype;

  // The bits of a float32 or an int32.
  template <bool kMayBeHalf = false>
  __device__ uint32_t bits(int index, int count, int group, uint32_t absent) const {
    if (index >= count) return absent;
    if (is_number) return data;
    if (!data) return absent;
    const int64_t at = index * stride + group * group_stride;
    if (!kMayBeHalf || dtype != kOutDtype) return reinterpret_cast<const uint32_t*>(data)[at];
    return __float_as_uint(widen<kOutDtype>(reinterpret_cast<const uint16_t*>(data)[at]));
  }
};

struct Gemm {
  const int8_t *x, *w;
  void* out;
  Term w_scale, x_scale, bias;
  int64_t x_stride, w_stride, out_stride;
  int m, k, n;
  int constant_weights;
};

// An absent term is replaced by the one value that changes no bit of any result: 1 for a scale
// and -0 for the bias. That spares the kernels a build for each epilogue.
constexpr uint32_t kOneBits = 0x3f800000, kMinusZeroBits = 0x80000000;

struct TokenTerms {
  float x_scale;
};

struct ChannelTerms {
  float w_scale, bias;
};

__device__ inline TokenTerms load_token_terms(const Gemm& gemm, int token) {
  return {__uint_as_float(gemm.x_scale.bits(token, gemm.m, 0, kOneBits))};
}

__device__ inline ChannelTerms load_channel_terms(const Gemm& gemm, int channel, int group = 0) {
  return {__uint_as_float(gemm.w_scale.bits(channel, gemm.n, group, kOneBits)),
          __uint_as_float(gemm.bias.bits<kOutIsHalf>(channel, gemm.n, group, kMinusZeroBits))};
}

// The intrinsics round each step and are never contracted, so all plans give the same bits.
__device__ inline float dequantize(int sum, const TokenTerms& token, const ChannelTerms& channel) {
  const float scaled = __fmul_rn(__fmul_rn(__int2float_rn(sum), channel.w_scale), token.x_scale);
  return __fadd_rn(scaled, channel.bias);
}
