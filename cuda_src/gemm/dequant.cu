// The second half of the cuBLASLt route: from int32 sums to y.
//
// gemm.x holds the sums, a column for each row of w, without padding. A thread takes 16 bytes of y
// in each of kRows rows, so that it loads its channels' scales once.
#include "gemm/gemm.cuh"

constexpr int kThreads = 128, kRows = 4;
constexpr int kChannels = kOutIsHalf ? 8 : 4;

__device__ inline void load_sums(int (&sums)[kChannels], const int* from, int count) {
  if constexpr (WHOLE_VECTORS) {
#pragma unroll
    for (int i = 0; i < kChannels; i += 4) {
      *reinterpret_cast<int4*>(&sums[i]) = *reinterpret_cast<const int4*>(from + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sums[i] = i < count ? from[i] : 0;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) dequant(const __grid_constant__ Gemm gemm) {
  const int blocks_n = ceil_div(gemm.n, kThreads * kChannels);
  const int first_token = blockIdx.x / blocks_n * kRows;
  const int channel = (blockIdx.x % blocks_n * kThreads + threadIdx.x) * kChannels;
  wait_for_previous_kernel(gemm.constant_weights);
  if (channel >= gemm.n) return;

  ChannelTerms channels[kChannels];
  TokenTerms tokens[kRows];
  alignas(16) int sums[kRows][kRowsPerChannel][kChannels];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int64_t token = min(first_token + row, gemm.m - 1);
    tokens[row] = load_token_terms(gemm, token);
#pragma unroll
    for (int part = 0; part < kRowsPerChannel; ++part) {
      const int64_t first = (token * kRowsPerChannel + part) * gemm.n + channel;
      load_sums(sums[row][part], reinterpret_cast<const int*>(gemm.x) + first, gemm.n - channel);
    }
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) channels[i] = load_channel_terms(gemm, channel + i);

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const auto value = [&](int i) {
      return dequantize([&](int part) { return sums[row][part][i]; }, tokens[row], channels[i]);
    };
    const auto word = [&](int i) {
      if constexpr (kOutIsHalf)
        return pack_halves<kOutDtype>(value(2 * i % kChannels), value((2 * i + 1) % kChannels));
      else
        return __float_as_uint(value(i));
    };
    store_vector(gemm, first_token + row, channel, {word(0), word(1), word(2), word(3)});
  }
}
