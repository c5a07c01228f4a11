// The call that every GEMM kernel is given, and the arithmetic of its epilogue:
//
//   sum       = (sum over k of x[m, k] * w[n, k]) - x_zero_point[m] * w_sums[n], in int32
//   out[m, n] = cast(float(sum) * w_scale[n] * x_scale[m] + bias[n])
//
// A row of x and out is a "token", and a column of out is a "channel". Each channel has a row of
// w or, with a GATE, two: row n is its gate and row N + n its up. The value before the cast is then
// GATE(gate's value) * up's value. Without a gate, it is ACTIVATION(the value).
//
// The kernels move TokenTerms and ChannelTerms about without looking inside, so a new term of
// lttune/core/call.py needs a change to this file alone. A term must never read `out`, because
// hopper.cu stores some outputs twice.
#pragma once

#include "common/term.cuh"
#include "gemm/activations.cuh"

using Sum = SUM;
constexpr Dtype kInDtype = Dtype::IN_DTYPE, kOutDtype = Dtype::OUT_DTYPE;
constexpr bool kIsInt8 = kInDtype == Dtype::int8;
constexpr bool kOutIsHalf = kOutDtype == Dtype::float16 || kOutDtype == Dtype::bfloat16;
constexpr Activation kGate = Activation::GATE;
constexpr int kRowsPerChannel = kGate == Activation::none ? 1 : 2;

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

// Of one row of w.
struct RowTerms {
  float w_scale, bias;
#ifdef HAS_X_ZERO_POINT
  uint32_t w_sums;
#endif
};

struct ChannelTerms {
  RowTerms rows[kRowsPerChannel];
};

__device__ inline TokenTerms load_token_terms(const Gemm& gemm, int token) {
  TokenTerms terms;
  terms.x_scale = __uint_as_float(gemm.x_scale.bits(token, gemm.m, 0, kOneBits));
#ifdef HAS_X_ZERO_POINT
  terms.x_zero_point = gemm.x_zero_point.bits(token, gemm.m, 0, 0);
#endif
  return terms;
}

__device__ inline RowTerms load_row_terms(const Gemm& gemm, int row, int end, int group) {
  RowTerms terms;
  terms.w_scale = __uint_as_float(gemm.w_scale.bits(row, end, group, kOneBits));
  terms.bias = __uint_as_float(gemm.bias.bits<kOutDtype>(row, end, group, kMinusZeroBits));
#ifdef HAS_X_ZERO_POINT
  terms.w_sums = gemm.w_sums.bits(row, end, group, 0);
#endif
  return terms;
}

__device__ inline ChannelTerms load_channel_terms(const Gemm& gemm, int channel, int group = 0) {
  ChannelTerms terms;
#pragma unroll
  for (int i = 0; i < kRowsPerChannel; ++i) {
    terms.rows[i] = load_row_terms(gemm, channel + i * gemm.n, (i + 1) * gemm.n, group);
  }
  return terms;
}

// The intrinsics round each step and are never contracted, so all plans give the same bits.
__device__ inline float scaled(int sum, const TokenTerms& token, const RowTerms& row) {
#ifdef HAS_X_ZERO_POINT
  sum -= token.x_zero_point * row.w_sums;
#endif
  return __fadd_rn(__fmul_rn(__fmul_rn(__int2float_rn(sum), row.w_scale), token.x_scale), row.bias);
}

// A float sum is scaled as cuBLASLt does it.
__device__ inline float scaled(float sum, const TokenTerms& token, const RowTerms& row) {
  return __fmaf_rn(sum, __fmul_rn(row.w_scale, token.x_scale), row.bias);
}

// `sum(i)` is that of the channel's i-th row of w.
template <class SumOfRow>
__device__ inline float dequantize(SumOfRow sum, const TokenTerms& token,
                                   const ChannelTerms& channel) {
  const auto value = [&](int i) { return scaled(sum(i), token, channel.rows[i]); };
  if constexpr (kGate == Activation::none) {
    return activated<Activation::ACTIVATION>(value(0));
  } else {
    return __fmul_rn(activated<kGate>(value(0)), value(1));
  }
}
