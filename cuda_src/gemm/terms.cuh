// The call that every GEMM kernel is given, and the arithmetic of its epilogue:
//
//   sum       = (sum over k of x[m, k] * w[n, k]) - x_zero_point[m] * w_sums[n], in int32
//   out[m, n] = cast(float(sum) * w_scale[n] * x_scale[m] + bias[n])
//
// A row of x and out is a "token"; a row of w, which is a column of out, is a "channel". The
// kernels move TokenTerms and ChannelTerms about without looking inside, so a new term of
// lttune/core/call.py needs a change to this file alone.
#pragma once

#include "common/term.cuh"

constexpr Dtype kOutDtype = Dtype::OUT_DTYPE;
constexpr bool kOutIsHalf = kOutDtype == Dtype::float16 || kOutDtype == Dtype::bfloat16;

struct Gemm {
  const int8_t *x, *w;
  void* out;
  Term w_scale, x_scale, bias, x_zero_point, w_sums;
  int64_t x_stride, w_stride, out_stride;
  int m, k, n;
  int constant_weights;
};

// An absent term is replaced by the one value that changes no bit of any result: 1 for a scale
// and -0 for the bias. That spares the kernels a build for each epilogue.
constexpr uint32_t kOneBits = 0x3f800000, kMinusZeroBits = 0x80000000;

struct TokenTerms {
  float x_scale;
#ifdef HAS_X_ZERO_POINT
  uint32_t x_zero_point;  // Unsigned, as a product on the way to the sum may wrap around.
#endif
};

struct ChannelTerms {
  float w_scale, bias;
#ifdef HAS_X_ZERO_POINT
  uint32_t w_sums;
#endif
};

__device__ inline TokenTerms load_token_terms(const Gemm& gemm, int token) {
  TokenTerms terms;
  terms.x_scale = __uint_as_float(gemm.x_scale.bits(token, gemm.m, 0, kOneBits));
#ifdef HAS_X_ZERO_POINT
  terms.x_zero_point = gemm.x_zero_point.bits(token, gemm.m, 0, 0);
#endif
  return terms;
}

__device__ inline ChannelTerms load_channel_terms(const Gemm& gemm, int channel, int group = 0) {
  ChannelTerms terms;
  terms.w_scale = __uint_as_float(gemm.w_scale.bits(channel, gemm.n, group, kOneBits));
  terms.bias = __uint_as_float(gemm.bias.bits<kOutDtype>(channel, gemm.n, group, kMinusZeroBits));
#ifdef HAS_X_ZERO_POINT
  terms.w_sums = gemm.w_sums.bits(channel, gemm.n, group, 0);
#endif
  return terms;
}

// The intrinsics round each step and are never contracted, so all plans give the same bits.
__device__ inline float dequantize(int sum, const TokenTerms& token, const ChannelTerms& channel) {
#ifdef HAS_X_ZERO_POINT
  sum -= token.x_zero_point * channel.w_sums;
#endif
  const float scaled = __fmul_rn(__fmul_rn(__int2float_rn(sum), channel.w_scale), token.x_scale);
  return __fadd_rn(scaled, channel.bias);
}
