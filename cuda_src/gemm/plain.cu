// The GEMM of last resort, for calls that neither cuBLASLt nor a fused kernel can run. It takes
// any sizes, strides and alignment on any GPU, and sums in SUM without tensor cores.
#include "gemm/gemm.cuh"

constexpr Dtype kInDtype = Dtype::IN_DTYPE;
constexpr int kSide = 16, kTile = 64, kEach = kTile / kSide;

__device__ inline SUM input(const int8_t* matrix, int64_t at) {
  if constexpr (kInDtype == Dtype::int8) {
    return matrix[at];
  } else if constexpr (kInDtype == Dtype::float8_e4m3fn) {
    // Its exponent and mantissa, moved into a float16's, make a number 256 times too small.
    const uint16_t bits = uint8_t(matrix[at]), size = bits & 127;
    return 256 * widen<Dtype::float16>(size == 127 ? 0x7fff : (bits & 128) << 8 | size << 7);
  } else {
    return widen<kInDtype>(reinterpret_cast<const uint16_t*>(matrix)[at]);
  }
}

// A float sum is scaled as cuBLASLt does it.
template <class Sum>
__device__ inline uint32_t finish(Sum sum, const TokenTerms& token, const ChannelTerms& channel) {
  if constexpr (kInDtype == Dtype::int8) {
    return output_bits(sum, token, channel);
  } else {
    return float_bits(sum * (channel.w_scale * token.x_scale) + channel.bias);
  }
}

extern "C" __global__ void __launch_bounds__(kSide* kSide)
    plain(const __grid_constant__ Gemm gemm) {
  __shared__ __align__(16) SUM x[kSide][kTile + 4], w[kSide][kTile + 4];
  const int2 tile = raster_tile(blockIdx.x, ceil_div(gemm.m, kTile), ceil_div(gemm.n, kTile), 16);
  const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;

  SUM sums[kEach][kEach] = {};
  for (int first_k = 0; first_k < gemm.k; first_k += kSide) {
#pragma unroll
    for (int i = down; i < kTile; i += kSide) {
      const int k = first_k + across, token = tile.x * kTile + i, channel = tile.y * kTile + i;
      x[across][i] = k < gemm.k && token < gemm.m ? input(gemm.x, token * gemm.x_stride + k) : 0;
      w[across][i] =
          k < gemm.k && channel < gemm.n ? input(gemm.w, channel * gemm.w_stride + k) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i / kEach][i % kEach] +=
            x[k][down * kEach + i / kEach] * w[k][across * kEach + i % kEach];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int token = tile.x * kTile + down * kEach + i / kEach;
    const int channel = tile.y * kTile + across * kEach + i % kEach;
    store_one(gemm, token, channel,
              finish(sums[i / kEach][i % kEach], load_token_terms(gemm, token),
                     load_channel_terms(gemm, channel)));
  }
}
