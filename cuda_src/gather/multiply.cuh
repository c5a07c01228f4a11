// A warp's part of one stage of gather.cu, for each dtype of the inputs.
//
// A stage holds TILE_M rows of TILE_K bytes of x, and then the weights: [TILE_N][TILE_K] for int8,
// [inputs][TILE_N] for floats. Rows are padded, so that those read together lie in other banks.
// Lane 4g + t keeps sums[i][4j + 2h + e], which is row 16i + 8h + g and channel column(j, t) + e.
#pragma once

#include "common/mma.cuh"
#include "gemm/terms.cuh"

constexpr int kItemBytes = item_bytes(kInDtype), kInputs = TILE_K / kItemBytes;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N, kStrips = kWarpM / 16;
static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && TILE_K % 32 == 0);

constexpr int kPadBytes = kItemBytes == 8 ? 32 : 16;  // As in lttune/kernels/grouped/gather.py.
constexpr int kWRows = kIsInt8 ? TILE_N : kInputs;
constexpr int kWRowBytes = kIsInt8 ? TILE_K : TILE_N * kItemBytes;
constexpr int kXPitch = TILE_K + kPadBytes, kWPitch = kWRowBytes + kPadBytes;

template <class Sum>
using Sums = Sum[kStrips][kWarpN / 2];

// Without tensor cores the layout is ours to choose, and four adjacent channels load at once.
__device__ constexpr int column(int j, int t) {
  return kInDtype == Dtype::float32 ? j / 2 * 16 + 4 * t + j % 2 * 2 : 8 * j + 2 * t;
}

// int8, float16 and bfloat16: 32 bytes of K at a time. `x` and `w` are the warp's corners.
template <class Sum>
__device__ inline void multiply_on_tensor_cores(Sums<Sum>& sums, const uint8_t* x, const uint8_t* w,
                                                int lane) {
  const uint32_t x_lane = shared_address(x) + lane % 16 * kXPitch + lane / 16 * 16;
  const uint32_t w_lane =
      shared_address(w) + (kIsInt8 ? (lane / 16 * 8 + lane % 8) * kWPitch + lane / 8 % 2 * 16
                                   : lane % 16 * kWPitch + lane / 16 * 16);
#pragma unroll
  for (int k = 0; k < TILE_K; k += 32) {
    uint4 a[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) a[i] = load_blocks(x_lane + 16 * i * kXPitch + k);
#pragma unroll
    for (int j = 0; j < kWarpN / 16; ++j) {
      const uint4 b = kIsInt8 ? load_blocks(w_lane + 16 * j * kWPitch + k)
                              : load_transposed_blocks(w_lane + k / 2 * kWPitch + 32 * j);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        if constexpr (kIsInt8) {
          mma_16x8x32(&sums[i][8 * j], a[i], b.x, b.y);
          mma_16x8x32(&sums[i][8 * j + 4], a[i], b.z, b.w);
        } else {
          mma_16x8x16<kInDtype>(&sums[i][8 * j], a[i], b.x, b.y);
          mma_16x8x16<kInDtype>(&sums[i][8 * j + 4], a[i], b.z, b.w);
        }
      }
    }
  }
}

// The tensor cores would round float32 inputs to 10 bits, so these are plain multiplications.
__device__ inline void multiply_float32(Sums<float>& sums, const uint8_t* x, const uint8_t* w,
                                        int lane) {
  x += lane / 4 * kXPitch;
  w += lane % 4 * 16;
#pragma unroll 2
  for (int k = 0; k < kInputs; k += 4) {
    alignas(16) float a[2 * kStrips][4];
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      *reinterpret_cast<float4*>(a[row]) =
          *reinterpret_cast<const float4*>(x + 8 * row * kXPitch + 4 * k);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        const float4 b = *reinterpret_cast<const float4*>(w + (k + step) * kWPitch + 64 * j);
#pragma unroll
        for (int row = 0; row < 2 * kStrips; ++row) {
          float* const to = &sums[row / 2][8 * j + row % 2 * 2];
          to[0] += a[row][step] * b.x;
          to[1] += a[row][step] * b.y;
          to[4] += a[row][step] * b.z;
          to[5] += a[row][step] * b.w;
        }
      }
    }
  }
}

__device__ inline void multiply_float64(Sums<double>& sums, const uint8_t* x, const uint8_t* w,
                                        int lane) {
  x += lane / 4 * kXPitch + lane % 4 * 8;
  w += lane % 4 * kWPitch + lane / 4 * 8;
#pragma unroll
  for (int k = 0; k < kInputs; k += 4) {
    double a[2 * kStrips];
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      a[row] = *reinterpret_cast<const double*>(x + 8 * row * kXPitch + 8 * k);
    }
#pragma unroll
    for (int j = 0; j < kWarpN / 8; ++j) {
      const double b = *reinterpret_cast<const double*>(w + k * kWPitch + 64 * j);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) mma_16x8x4(&sums[i][4 * j], a[2 * i], a[2 * i + 1], b);
    }
  }
}

template <class Sum>
__device__ inline void multiply(Sums<Sum>& sums, const uint8_t* x, const uint8_t* w, int lane) {
  if constexpr (kItemBytes == 8) {
    multiply_float64(sums, x, w, lane);
  } else if constexpr (kItemBytes == 4) {
    multiply_float32(sums, x, w, lane);
  } else {
    multiply_on_tensor_cores(sums, x, w, lane);
  }
}
