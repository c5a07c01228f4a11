// From a row of floats to int8: value = round(x / scale) + zero point, with ties to even.
// lttune/torch/plain.py has the same arithmetic in plain PyTorch.
//
// STATIC      takes the scale and the zero point as given.
// ASYMMETRIC  spreads the range from the lowest to the highest value over -128 to 127. Otherwise
//             the largest magnitude becomes 127.
// FP8         rounds to e4m3 instead, whose largest value is 448.
#pragma once

#include "operands/rotation.cuh"

constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;
constexpr float kLargest = FP8 ? 448 : 127;

// The extremes of some floats and zero, as bits. Among floats of one sign, the bits are ordered
// as the magnitudes are, with NaN last, so a maximum of integers cannot lose a NaN.
struct Range {
  uint32_t high = 0;        // A signed maximum passes over the negative floats.
  uint32_t low = kSignBit;  // An unsigned one passes over the positive floats.

  __device__ void add(uint32_t high_bits, uint32_t low_bits) {
    high = max(int(high), int(high_bits)), low = max(low, low_bits);
  }

  template <int kCount>
  __device__ void add(const Span<kCount>& span) {
#pragma unroll
    for (const Piece& piece : span.pieces) {
#pragma unroll
      for (const float value : piece.values) add(__float_as_uint(value), __float_as_uint(value));
    }
  }

  // Every thread ends with the range of the whole block.
  __device__ void join_block() {
    __shared__ uint2 of_warps[kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
    const uint2 own = {warp_max(high), warp_max(low)};
    if (lane == 0) of_warps[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    const uint2 other = lane < blockDim.x / kWarpSize ? of_warps[lane] : own;
    high = warp_max(other.x), low = warp_max(other.y);
  }
};

// Divides by one scale many times. A reciprocal and one correction give the correctly rounded
// quotient in three instructions, once a tiny scale has been moved up, out of underflow's way.
struct Divider {
  static constexpr float kTiny = 0x1p-80f;
  float boost, scale, reciprocal;

  // A row without a scale is clamped to zeros, which any divisor leaves so.
  __device__ explicit Divider(float given)
      : boost(given < kTiny ? 1 / kTiny : 1),
        scale(given > 0 ? given * boost : 1),
        reciprocal(__frcp_rn(scale)) {}

  __device__ float of_boosted(float value) const {
    const float rough = __fmul_rn(value, reciprocal);
    return __fmaf_rn(__fmaf_rn(-rough, scale, value), reciprocal, rough);
  }
};

// What a row's integers stand for: (value - zero_point) * scale.
struct Grid {
  float scale;
  int zero_point;
};

// A row that is not finite gets the scale NaN, so that its row of a product is NaN.
__device__ inline Grid grid_for(const Range& range, Grid grid) {
  const uint32_t largest = max(range.high, range.low & ~kSignBit);
  if constexpr (ASYMMETRIC && !STATIC) {
    const float low = __uint_as_float(range.low);
    grid.scale = __fdiv_rn(__fsub_rn(__uint_as_float(range.high), low), 255);
    grid.zero_point = __float2int_rn(fminf(127, __fsub_rn(-128, __fdiv_rn(low, grid.scale))));
  } else if constexpr (!STATIC) {
    grid = {__fdiv_rn(__uint_as_float(largest), kLargest), 0};
  }
  if (max(largest, __float_as_uint(grid.scale) & ~kSignBit) >= kInfinityBits) {
    grid.scale = __uint_as_float(kNanBits);
  }
  if (!(grid.scale > 0)) grid.zero_point = 0;
  return grid;
}

// Brings values within what the grid can hold, and boosts them for the divider.
template <int kCount>
__device__ inline void clamp(Span<kCount>& span, const Grid& grid, const Divider& divider) {
  // A symmetric range fits its scale, unless that is so tiny that it has lost digits.
  if (!STATIC && !ASYMMETRIC && grid.scale >= Divider::kTiny) return;
  const float step = grid.scale > 0 ? divider.scale : 0;
  const float low = ((!FP8 && (STATIC || ASYMMETRIC) ? -128 : -kLargest) - grid.zero_point) * step;
  const float high = (kLargest - grid.zero_point) * step;
#pragma unroll
  for (Piece& piece : span.pieces) {
#pragma unroll
    for (float& value : piece.values) value = fmaxf(low, fminf(high, value * divider.boost));
  }
}

// The eight bytes of a piece that has been clamped.
__device__ inline uint2 rounded(const Piece& piece, const Grid& grid, const Divider& divider) {
  if constexpr (FP8) {
    const auto pair = [&](int i) {
      return pack_e4m3(divider.of_boosted(piece.values[i]),
                       divider.of_boosted(piece.values[i + 1]));
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
  // Adding 1.5 * 2^23 rounds to an integer in the lowest bits, far faster than a conversion does.
  // The wide rotation has rounded its values already, so it needs no exact quotient.
  const auto byte = [&](int i) {
    const float shifted = kIsWide ? __fmaf_rn(piece.values[i], divider.reciprocal, 0x1.8p23f)
                                  : __fadd_rn(divider.of_boosted(piece.values[i]), 0x1.8p23f);
    return __float_as_uint(shifted) + (ASYMMETRIC ? grid.zero_point : 0);
  };
  const auto word = [&](int i) {
    return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40),
                       __byte_perm(byte(i + 2), byte(i + 3), 0x40), 0x5410);
  };
  return {word(0), word(4)};
}
