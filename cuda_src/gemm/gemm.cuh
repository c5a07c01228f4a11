// What every GEMM kernel shares: its arguments, the dequantisation and dependent launch.
//
// y[m, n] = cast(float(sum over k of x[m, k] * w[n, k]) * w_scale[n] * x_scale[m] + bias[n])
//
// A row of x and y is a "token"; a row of w, which is a column of y, is a "channel".
// Compile-time parameters arrive as macros. All kernels have OUT_DTYPE, and WHOLE_VECTORS, which
// says that every row of y starts and ends on 16 bytes.
#pragma once

#include "common/types.cuh"

constexpr Dtype kOutDtype = Dtype::OUT_DTYPE;
constexpr bool kOutIsHalf = kOutDtype == Dtype::float16 || kOutDtype == Dtype::bfloat16;

// Mirrors Call.packed in lttune/kernels/call.py. Strides count elements.
struct Gemm {
  const int8_t* x;
  const int8_t* w;
  void* y;
  const float* w_scale;  // Null: w_scale_value serves every channel.
  const float* x_scale;  // Null: x_scale_value serves every token.
  const void* bias;      // Null, float32, or of y's dtype.
  int64_t x_stride, w_stride, y_stride, w_scale_stride, x_scale_stride, bias_stride;
  float w_scale_value, x_scale_value;
  int m, k, n;
  int bias_is_float32;
  int constant_weights;
};
static_assert(sizeof(Gemm) == 128);

// An absent term is replaced by the one value that changes no bit of any result: 1 for a scale
// and -0 for the bias. That spares the kernels a variant for each epilogue.
__device__ inline float load_w_scale(const Gemm& gemm, int channel) {
  const bool present = gemm.w_scale && channel < gemm.n;
  return present ? gemm.w_scale[channel * gemm.w_scale_stride] : gemm.w_scale_value;
}

__device__ inline float load_x_scale(const Gemm& gemm, int token) {
  const bool present = gemm.x_scale && token < gemm.m;
  return present ? gemm.x_scale[token * gemm.x_scale_stride] : gemm.x_scale_value;
}

__device__ inline float load_bias(const Gemm& gemm, int channel) {
  if (!gemm.bias || channel >= gemm.n) return -0.0f;
  const int64_t at = channel * gemm.bias_stride;
  if (!kOutIsHalf || gemm.bias_is_float32) return static_cast<const float*>(gemm.bias)[at];
  return widen<kOutDtype>(static_cast<const uint16_t*>(gemm.bias)[at]);
}

// The intrinsics round each step and are never contracted, so all plans give the same bits.
__device__ inline float dequantize(int sum, float w_scale, float x_scale, float bias) {
  return __fadd_rn(__fmul_rn(__fmul_rn(__int2float_rn(sum), w_scale), x_scale), bias);
}

// Two outputs of a 16-bit dtype in one word.
__device__ inline uint32_t pack_halves(float low, float high) {
  uint32_t word;
  if (kOutDtype == Dtype::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// One output's bits, in the low end of the word.
__device__ inline uint32_t float_bits(float value) {
  return kOutIsHalf ? pack_halves(value, 0) : __float_as_uint(value);
}

__device__ inline uint32_t output_bits(int sum, float w_scale, float x_scale, float bias) {
  return kOutDtype == Dtype::int32 ? sum : float_bits(dequantize(sum, w_scale, x_scale, bias));
}

__device__ inline void store_one(const Gemm& gemm, int token, int channel, uint32_t bits) {
  if (token >= gemm.m || channel >= gemm.n) return;
  const int64_t at = token * gemm.y_stride + channel;
  if (kOutIsHalf) {
    static_cast<uint16_t*>(gemm.y)[at] = bits;
  } else {
    static_cast<uint32_t*>(gemm.y)[at] = bits;
  }
}

// Stores 16 bytes of one token, from a channel that starts a group of 16 bytes.
__device__ inline void store_vector(const Gemm& gemm, int token, int channel, uint4 words) {
  constexpr int kBytes = kOutIsHalf ? 2 : 4, kCount = 16 / kBytes;
  if constexpr (WHOLE_VECTORS) {
    char* const row = static_cast<char*>(gemm.y) + token * gemm.y_stride * kBytes;
    char* const to = row + int64_t{channel} * kBytes;
    if (token < gemm.m && channel < gemm.n) *reinterpret_cast<uint4*>(to) = words;
  } else {
#pragma unroll 1  // This is inlined at every store, so it stays small.
    for (int i = 0; i < kCount; ++i) {
      store_one(gemm, token, channel + i, words.x);
      words = {__funnelshift_rc(words.x, words.y, 8 * kBytes),
               __funnelshift_rc(words.y, words.z, 8 * kBytes),
               __funnelshift_rc(words.z, words.w, 8 * kBytes),
               __funnelshift_rc(words.w, 0, 8 * kBytes)};
    }
  }
}

// The order in which tiles are visited: down a band of `band` tiles along M, then across N, so
// that the tiles in flight at one time share rows of x and w in L2.
__device__ inline int2 raster_tile(uint32_t index, uint32_t tiles_m, uint32_t tiles_n,
                                   uint32_t band) {
  if (tiles_m == 1) return {0, int(index)};
  const uint32_t first_m = index / (band * tiles_n) * band;
  const uint32_t within = index - first_m * tiles_n;
  const uint32_t height = min(band, tiles_m - first_m);
  return {int(first_m + within % height), int(within / height)};
}
