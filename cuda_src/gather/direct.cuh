// 16 rows by 8 channels of a float product, read straight from global memory.
//
// It is slow, but needs few registers, and so does not limit how many blocks of gather.cu run at
// once. It adds in the order of multiply.cuh, so that it gives the same bits.
#pragma once

#include "gather/multiply.cuh"

// Adds x[rows] times w[:, channel : channel + 8]. Lane 4g + t is given the rows of x for rows g and
// g + 8, and keeps sums[2h + e], which is row g + 8h and channel 2t + e. A row of -1 keeps its
// sums, whatever the weights are. The whole warp must call this.
template <class Sum>
__device__ inline void add_directly(Sum (&sums)[4], const Gemm& gemm, const int (&rows)[2],
                                    const int8_t* w, int channel, int lane) {
  Sum added[4] = {sums[0], sums[1], sums[2], sums[3]};
  if constexpr (kItemBytes == 2) {
    const auto load = [](const int8_t* halves, int64_t at) -> uint64_t {
      return reinterpret_cast<const uint16_t*>(halves)[at];
    };
    const int own_channel = channel + lane / 4;
#pragma unroll 1
    for (int first = 0; first < gemm.k; first += 16) {
      // The MMA takes inputs 2t, 2t + 1, 2t + 8 and 2t + 9 from a lane, of two rows and a channel.
      uint64_t top = 0, bottom = 0, b = 0;
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        const int k = first + lane % 4 * 2 + i / 2 * 8 + i % 2;
        if (k >= gemm.k) continue;
        if (rows[0] >= 0) top |= load(gemm.x, rows[0] * gemm.x_stride + k) << 16 * i;
        if (rows[1] >= 0) bottom |= load(gemm.x, rows[1] * gemm.x_stride + k) << 16 * i;
        if (own_channel < gemm.n) b |= load(w, k * gemm.w_stride + own_channel) << 16 * i;
      }
      const uint4 a = {uint32_t(top), uint32_t(bottom), uint32_t(top >> 32),
                       uint32_t(bottom >> 32)};
      mma_16x8x16<kInDtype>(added, a, b, b >> 32);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own_channel = channel + lane % 4 * 2 + i % 2;
      if (rows[i / 2] < 0 || own_channel >= gemm.n) continue;
      const Sum* const x_row = reinterpret_cast<const Sum*>(gemm.x) + rows[i / 2] * gemm.x_stride;
      const Sum* const w_column = reinterpret_cast<const Sum*>(w) + own_channel;
#pragma unroll 1
      for (int k = 0; k < gemm.k; ++k)
        added[i] = fma(x_row[k], w_column[k * gemm.w_stride], added[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = rows[i / 2] < 0 ? sums[i] : added[i];
}
