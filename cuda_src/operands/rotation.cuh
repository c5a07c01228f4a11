// The rotation that spreads a row's outliers before it is rounded: an orthonormal Hadamard
// transform of each block of the row. lttune/core/scheme.py defines it. Stored weights depend on
// its blocks and its signs, so neither may change.
//
// ROTATION      is the size of a block, or 0.
// WHOLE_BLOCKS  says that a row is made of such blocks alone.
#pragma once

#include "common/mma.cuh"
#include "operands/pieces.cuh"

constexpr bool kIsWide = ROTATION == 1024;

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((127 + exponent) << 23);
}

// What keeps the length of a block of 2^bits elements: one over the square root of their count.
__device__ inline float normalizer(int bits) {
  return power_of_two(-(bits / 2)) * (bits % 2 ? 0.70710678f : 1);
}

__device__ inline int parity(int bits) { return __popc(bits) % 2; }

// A narrow block takes a round for each bit of an element's place, which turns pairs (a, b) into
// (a + b, a - b). Three rounds lie within a piece, and the others go across lanes.
__device__ inline Piece rotated_narrow(Piece piece) {
  float (&v)[kPiece] = piece.values;
#pragma unroll
  for (int distance = 1; distance < kPiece; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (i & distance) continue;
      const float a = v[i], b = v[i + distance];
      v[i] = __fadd_rn(a, b), v[i + distance] = __fsub_rn(a, b);
    }
  }
#pragma unroll
  for (int distance = 1; distance < ROTATION / kPiece; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
    for (float& own : v) own = __fmaf_rn(own, sign, __shfl_xor_sync(kAllLanes, own, distance));
  }
#pragma unroll
  for (float& own : v) own = __fmul_rn(own, normalizer(31 - __clz(ROTATION)));
  return piece;
}

// Ten such rounds would take longer than moving the row does, so a wide block goes through the
// tensor cores. A warp holds it as 32 groups of 32 elements. One product with the Hadamard matrix
// of 32 mixes the elements of each group, and a second one mixes the groups.
//
// Their inputs are float16, scaled so that the largest is below 2^-5. A float16 is a multiple of
// 2^-24, so any sum of 32 fits in float32's 24 bits. The sums are therefore exact, and the same on
// every GPU and on the CPU. Only the two conversions round, about ten times more finely than int8.
//
// With lane = 4g + t, a lane holds the pieces (g + 8j, t) for j < 4: piece t of group g + 8j.

// A lane's share of a 32 x 32 matrix: its rows (g, r) and its columns (t, q, b), for r and q below
// 4 and b below 2. Which row and column of the Hadamard matrix those stand for is ours to choose.
struct Hadamard {
  uint32_t words[4][4];  // By r and q. b is the half of the word.

  // Entries are 1/32, and negative if their row and column share an odd count of bits. g meets
  // 2t + b, and r meets q.
  __device__ Hadamard(int g, int t) {
    const uint32_t first = 0x28002800 ^ parity(g & 2 * t) * 0x80008000 ^ uint32_t(g) << 31;
    // The MMAs need only one quadruple of registers and its negative. blockIdx.y is 0, and hides
    // that their words repeat: the compiler would keep one of each, and copy it about for every
    // MMA.
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i / 4, q = i % 4, place = (r & q & 2) * 2 + r % 2 * 2 + q % 2;
      words[r][q] = (first ^ parity(r & q) * 0x80008000) + place * blockIdx.y;
    }
  }

  // Piece j gives the columns (t, q, b) of one vector for each g, as its element 2q + b. Then
  // element 2j + b of piece r is row (g, r) of the product with vector 2t + b of those.
  __device__ void multiply(Piece (&pieces)[4]) const {
    uint32_t halves[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* const pair = pieces[i / 4].values + i % 4 * 2;
      halves[i / 4][i % 4] = pack_halves<Dtype::float16>(pair[0], pair[1]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, r = i % 2 * 2;
      float sums[4] = {};
#pragma unroll
      for (int q = 0; q < 4; q += 2) {
        const uint4 a = {words[r][q], words[r + 1][q], words[r][q + 1], words[r + 1][q + 1]};
        mma_16x8x16<Dtype::float16>(sums, a, halves[j][q], halves[j][q + 1]);
      }
#pragma unroll
      for (int s = 0; s < 4; ++s) pieces[r + s / 2].values[2 * j + s % 2] = sums[s];
    }
  }
};

// Scales the span for float16, with the rotation's signs. Returns the exponent that undoes that.
__device__ inline int scale_down(Span<4>& span) {
  float of_pieces[4] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    of_pieces[i % 4] = fmaxf(of_pieces[i % 4], fabsf(span.pieces[i % 4].values[i / 4]));
  }
  const float largest = fmaxf(fmaxf(of_pieces[0], of_pieces[1]), fmaxf(of_pieces[2], of_pieces[3]));
  const int exponent = min(120, int(warp_max(__float_as_uint(largest)) >> 23) - 121);
  const int lane = threadIdx.x % kWarpSize;
  const float low = power_of_two(-exponent) * (parity(lane & lane >> 1 & 0b1010) ? -1.f : 1.f);
  const float high = lane % 2 ? -low : low;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int j = i / kPiece, element = i % kPiece;
    const float factor = element < 4 ? low : high;
    float& value = span.pieces[j].values[element];
    value = __fmul_rn(value, (j == 3) != (element % 4 == 3) ? -factor : factor);
  }
  return exponent;
}

// Of the block that holds a group, among so many whole ones. Those after the last whole block are
// cut as the set bits of their count are, so it is the highest bit in which the two differ.
__device__ inline int log_of_block(int group, int groups) { return 31 - __clz(group ^ groups); }

template <bool kIsWhole>
__device__ inline void rotate_wide(Span<4>& span, int k) {
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4, groups = k / 32 % 32;
  Piece last = {};  // What follows the last whole group stays as it is.
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (!kIsWhole && g + 8 * j == groups) last = span.pieces[j];
  }
  const int exponent = scale_down(span);
  // Row (g, r) is element 8(g / 2) + 2r + g % 2 of a group, and then group g + 8r. With these
  // choices, every value ends in the register in which it began.
  Hadamard matrix(g, t);
  matrix.multiply(span.pieces);
#pragma unroll
  for (int i = 0; i < 32; ++i) {  // Groups of different blocks do not mix.
    const int r = i / 8, q = i / 2 % 4, b = i % 2, group = g + 8 * r;
    if (!kIsWhole && (group ^ (8 * q + 2 * t + b)) >> max(0, log_of_block(group, groups)))
      matrix.words[r][q] &= 0xffff0000 >> 16 * b;
  }
  matrix.multiply(span.pieces);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int group = g + 8 * j, bits = kIsWhole ? 5 : max(0, log_of_block(group, groups));
    // The bits that a block's groups share have given all its entries one more sign.
    const float factor = normalizer(5 + bits) * (!kIsWhole && parity(group >> bits) ? -1024 : 1024);
#pragma unroll
    for (float& value : span.pieces[j].values)
      value = __fmul_rn(value, __fmul_rn(factor, power_of_two(exponent)));
    if (!kIsWhole && group >= groups) span.pieces[j] = group == groups ? last : Piece{};
  }
}

// The whole warp must call this together.
template <int kCount>
__device__ inline void rotate(Span<kCount>& span, int k) {
  if constexpr (kIsWide) {
    const bool is_whole = WHOLE_BLOCKS || __all_sync(kAllLanes, span.index(3) < k / kPiece);
    is_whole ? rotate_wide<true>(span, k) : rotate_wide<false>(span, k);
  } else if constexpr (ROTATION) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Piece mixed = rotated_narrow(span.pieces[i]);
      if (WHOLE_BLOCKS || (span.index(i) * kPiece | (ROTATION - 1)) < k) span.pieces[i] = mixed;
    }
  }
}
