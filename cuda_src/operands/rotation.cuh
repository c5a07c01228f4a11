// The rotation that spreads a row's outliers before it is rounded: an orthonormal Hadamard
// transform of each block of the row. lttune/core/scheme.py defines it.
//
// ROTATION      is the size of a block, or 0.
// WHOLE_BLOCKS  says that a row is made of such blocks alone.
//
// A block of 2^r elements takes r rounds. Each turns the pairs (a, b) whose places differ in one
// bit into (a + b, a - b). A warp holds 1,024 elements, and a place has these bits:
//
//   9 8      which of a thread's four pieces
//   7 ... 3  the lane
//   2 1 0    the element within the piece
//
// The rounds take the bits in the order 0, 1, 2, 9, 8, 3, ..., 7. The CPU's path does too, as the
// order decides how the sums round.
#pragma once

#include "operands/pieces.cuh"

constexpr bool kIsWide = ROTATION == 1024;
constexpr int kPieceBits = 3, kLaneBits = 5;

__device__ inline float sign_of(int is_negative) { return is_negative ? -1.f : 1.f; }

// (a + sign * b, a - sign * b). A sign costs nothing, as a multiply-add is as fast as an add.
__device__ inline void mix(float& a, float& b, float sign) {
  const float sum = __fmaf_rn(b, sign, a);
  b = __fmaf_rn(b, -sign, a), a = sum;
}

__device__ inline void mix(Piece& a, Piece& b, float sign) {
#pragma unroll
  for (int i = 0; i < kPiece; ++i) mix(a.values[i], b.values[i], sign);
}

// The first three rounds. They also apply the wide rotation's signs: bit b of an element's place
// negates it if bit b + 3, which is the lane's bit b, is set too.
__device__ inline void mix_within(Piece& piece) {
#pragma unroll
  for (int distance = 1; distance < kPiece; distance *= 2) {
    const float sign = sign_of(kIsWide && threadIdx.x & distance);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (!(i & distance)) mix(piece.values[i], piece.values[i + distance], sign);
    }
  }
}

__device__ inline void scale(Piece& piece, float factor) {
#pragma unroll
  for (float& value : piece.values) value = __fmul_rn(value, factor);
}

// The rounds of the block that holds a piece. The wide rotation cuts the rest of a row as the set
// bits of its length do, so a piece's block is the highest bit in which it and the length differ.
__device__ inline int rounds_of(int index, int k) {
  const int most = 31 - __clz(ROTATION), pieces = k / kPiece;
  if (WHOLE_BLOCKS) return most;
  const int rounds = index < pieces ? min(most, kPieceBits + 31 - __clz(index ^ pieces)) : 0;
  return kIsWide || rounds == most ? rounds : 0;
}

// Blocks of any sizes. In a round across lanes, each lane fetches all of its partner's values.
template <int kCount>
__device__ inline void rotate_blocks(Span<kCount>& span, int k) {
  int rounds[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    rounds[i] = rounds_of(span.indices[i], k);
    if (rounds[i]) mix_within(span.pieces[i]);
  }
  if constexpr (kIsWide) {  // Only a whole block has a round on bit 9.
    if (rounds[0] > 8) mix(span.pieces[0], span.pieces[1], 1);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int bit = 0; bit < kLaneBits && kPiece << bit < ROTATION; ++bit) {
      const float sign = sign_of(threadIdx.x >> bit & 1);
#pragma unroll
      for (float& own : span.pieces[i].values) {
        const float other = __shfl_xor_sync(kAllLanes, own, 1 << bit);
        if (rounds[i] > kPieceBits + bit) own = __fmaf_rn(own, sign, other);
      }
    }
    const float power_of_two = __int_as_float((127 - rounds[i] / 2) << 23);
    scale(span.pieces[i], rounds[i] % 2 ? power_of_two * 0.70710678f : power_of_two);
  }
}

// One block of 1,024, with half the shuffles, which would otherwise limit the kernel.
//
// Two lanes that are partners in a round each hold two pieces, so there are two pairs to mix. They
// trade one piece, and each lane mixes one pair. The lower lane gives away its second piece, and
// the upper one its first. So that both can name the same registers, the round before leaves the
// upper lane's pieces swapped, which is no more than the sign in `mix`.
//
// The upper lane then has its pair as (b, a), and so gets b - a. That sign passes through the later
// rounds unchanged, and is undone with the scale. Each trade also exchanges a bit of the lane with
// the bit that tells the two pieces apart, so the pieces end in other lanes.
__device__ inline void rotate_wide_block(Span<4>& span) {
  const int lane = threadIdx.x % kWarpSize, first = span.indices[0] - lane;
  Piece(&pieces)[4] = span.pieces;
#pragma unroll
  for (Piece& piece : pieces) mix_within(piece);
  mix(pieces[0], pieces[2], 1), mix(pieces[1], pieces[3], 1);
#pragma unroll
  for (int bit = 0; bit <= kLaneBits; ++bit) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      mix(pieces[i], pieces[i + 1], sign_of(lane >> bit & 1));
      if (bit == kLaneBits) continue;
#pragma unroll
      for (float& value : pieces[i + 1].values) value = __shfl_xor_sync(kAllLanes, value, 1 << bit);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bits = i % 2 << kLaneBits | lane;  // Bit 8 of the place, then bits 3 to 7.
    span.indices[i] = first + (i / 2 << 6 | bits % 2 << 5 | bits / 2);
    scale(pieces[i], sign_of(__popc(bits & bits >> 1) % 2) / 32);
  }
}

// The whole warp must call this together.
template <int kCount>
__device__ inline void rotate(Span<kCount>& span, int k) {
  if constexpr (kIsWide) {
    const bool is_whole = WHOLE_BLOCKS || __all_sync(kAllLanes, span.indices[3] < k / kPiece);
    is_whole ? rotate_wide_block(span) : rotate_blocks(span, k);
  } else if constexpr (ROTATION) {
    rotate_blocks(span, k);
  }
}
