// The GEMM of last resort, for calls that neither cuBLASLt nor a fused kernel can run. It takes
// any sizes, strides and alignment on any GPU, and sums without tensor cores.
#include "gemm/gemm.cuh"

constexpr int kSide = 16, kTile = 64, kEach = kTile / kSide;
constexpr int kTileChannels = kTile / kRowsPerChannel, kOwnChannels = kEach / kRowsPerChannel;

__device__ inline Sum input(const int8_t* matrix, int64_t at) {
  if constexpr (kIsInt8) {
    return matrix[at];
  } else if constexpr (kInDtype == Dtype::float8_e4m3fn) {
    // Its exponent and mantissa, moved into a float16's, make a number 256 times too small.
    const uint16_t bits = uint8_t(matrix[at]), size = bits & 127;
    return 256 * widen<Dtype::float16>(size == 127 ? 0x7fff : (bits & 128) << 8 | size << 7);
  } else {
    return widen<kInDtype>(reinterpret_cast<const uint16_t*>(matrix)[at]);
  }
}

extern "C" __global__ void __launch_bounds__(kSide* kSide)
    plain(const __grid_constant__ Gemm gemm) {
  __shared__ __align__(16) Sum x[kSide][kTile + 4], w[kSide][kTile + 4];
  const int2 tile =
      raster_tile(blockIdx.x, ceil_div(gemm.m, kTile), ceil_div(gemm.n, kTileChannels), 16);
  const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;

  Sum sums[kEach][kEach] = {};
  for (int first_k = 0; first_k < gemm.k; first_k += kSide) {
#pragma unroll
    for (int i = down; i < kTile; i += kSide) {
      const int k = first_k + across, token = tile.x * kTile + i;
      const int row = weight_row<kEach>(gemm, tile.y * kTileChannels, i);
      x[across][i] = k < gemm.k && token < gemm.m ? input(gemm.x, token * gemm.x_stride + k) : 0;
      w[across][i] = k < gemm.k ? input(gemm.w, row * gemm.w_stride + k) : 0;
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
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kOwnChannels; ++j) {
      const int token = tile.x * kTile + down * kEach + i;
      const int channel = tile.y * kTileChannels + across * kOwnChannels + j;
      const auto sum = [&](int row) { return sums[i][row * kOwnChannels + j]; };
      store_one(gemm, token, channel,
                output_bits(sum, load_token_terms(gemm, token), load_channel_terms(gemm, channel)));
    }
  }
}
