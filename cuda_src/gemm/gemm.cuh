// What every GEMM kernel shares: storing outputs, and the order of tiles.
//
// Compile-time parameters arrive as macros. All kernels have those of terms.cuh, and WHOLE_VECTORS,
// which says that every row of the output starts and ends on 16 bytes.
#pragma once

#include "gemm/terms.cuh"

// One output's bits, in the low end of the word.
__device__ inline uint32_t float_bits(float value) {
  return kOutIsHalf ? pack_halves<kOutDtype>(value, 0) : __float_as_uint(value);
}

template <class SumOfRow>
__device__ inline uint32_t output_bits(SumOfRow sum, const TokenTerms& token,
                                       const ChannelTerms& channel) {
  if constexpr (kOutDtype == Dtype::int32)
    return sum(0);
  else
    return float_bits(dequantize(sum, token, channel));
}

// The i-th row of w in a tile. The rows come in runs of kRun, each with the gates of its channels
// and then their ups, so that one thread gets both sums. Past the edge, the last channel repeats.
template <int kRun>
__device__ inline int weight_row(const Gemm& gemm, int first_channel, uint32_t i) {
  constexpr uint32_t kChannels = kRun / kRowsPerChannel;
  const int channel =
      first_channel + (kRowsPerChannel == 1 ? i : i / kRun * kChannels + i % kChannels);
  return min(channel, gemm.n - 1) + i / kChannels % kRowsPerChannel * gemm.n;
}

__device__ inline void store_one(const Gemm& gemm, int token, int channel, uint32_t bits) {
  if (token >= gemm.m || channel >= gemm.n) return;
  const int64_t at = token * gemm.out_stride + channel;
  if (kOutIsHalf) {
    static_cast<uint16_t*>(gemm.out)[at] = bits;
  } else {
    static_cast<uint32_t*>(gemm.out)[at] = bits;
  }
}

// Stores 16 bytes of one token, from a channel that starts a group of 16 bytes.
__device__ inline void store_vector(const Gemm& gemm, int token, int channel, uint4 words) {
  constexpr int kBytes = kOutIsHalf ? 2 : 4, kCount = 16 / kBytes;
  if constexpr (WHOLE_VECTORS) {
    char* const row = static_cast<char*>(gemm.out) + token * gemm.out_stride * kBytes;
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

// Stores 16-bit outputs of one channel, for eight tokens. Where rows are ragged, a warp that
// stores like this still writes adjacent bytes with each instruction.
__device__ inline void store_column(const Gemm& gemm, int token, int channel, uint4 words) {
  const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
  const int count = channel < gemm.n ? gemm.m - token : 0;
  uint16_t* to = static_cast<uint16_t*>(gemm.out) + token * gemm.out_stride + channel;
#pragma unroll
  for (int i = 0; i < 8; ++i, to += gemm.out_stride) {
    if (i < count) *to = pairs[i / 2] >> i % 2 * 16;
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
