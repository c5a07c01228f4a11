// From tensor-core accumulators to y, without a trip through shared memory.
//
// mma.sync and wgmma both leave a warp with a strip of 16 rows, made of 8x8 blocks. Of each
// block, lane 4g + t holds row g, columns 2t and 2t + 1:
//
//   sums[4j + 2h + e] is row 8h + g, column 8j + 2t + e
//
// Rows are tokens and columns are rows of w, or the reverse when the operands are swapped. With a
// gate, the first half of the columns are the gates and the second half their ups.
#pragma once

#include "common/mma.cuh"
#include "gemm/gemm.cuh"

// Positions are a token and a channel.
__device__ inline int2 operator+(int2 a, int2 b) { return {a.x + b.x, a.y + b.y}; }

// The terms of a tile, in shared memory.
template <int kTokens, int kChannels>
struct alignas(16) Terms {
  ChannelTerms channels[kChannels];
  TokenTerms tokens[kTokens];
};

// Holds a thread's share of Terms, so that the loads fly while the main loop runs.
template <int kTokens, int kChannels, int kThreads>
struct TermsLoader {
  static constexpr int kTokenRounds = ceil_div(kTokens, kThreads);
  static constexpr int kChannelRounds = ceil_div(kChannels, kThreads);
  ChannelTerms channels[kChannelRounds];
  TokenTerms tokens[kTokenRounds];

  // `own` is this thread's first token and channel.
  __device__ TermsLoader(const Gemm& gemm, int2 own, int group = 0) {
#pragma unroll
    for (int i = 0; i < kChannelRounds; ++i) {
      channels[i] = load_channel_terms(gemm, own.y + i * kThreads, group);
    }
#pragma unroll
    for (int i = 0; i < kTokenRounds; ++i) tokens[i] = load_token_terms(gemm, own.x + i * kThreads);
  }

  __device__ void publish(Terms<kTokens, kChannels>& terms, int thread) const {
#pragma unroll
    for (int i = 0; i < kChannelRounds; ++i) {
      if (const int at = i * kThreads + thread; at < kChannels) terms.channels[at] = channels[i];
    }
#pragma unroll
    for (int i = 0; i < kTokenRounds; ++i) {
      if (const int at = i * kThreads + thread; at < kTokens) terms.tokens[at] = tokens[i];
    }
  }
};

// Of two lanes `distance` apart, the lower ends with both their lows and the upper with both highs.
__device__ inline void exchange(uint32_t& low, uint32_t& high, int lane, int distance) {
  const bool upper = lane & distance;
  const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Lane t of each quad enters with word t of four blocks, and leaves with all four of block t.
__device__ inline uint4 transpose_quad(uint4 words, int lane) {
  exchange(words.x, words.y, lane, 1);
  exchange(words.z, words.w, lane, 1);
  exchange(words.x, words.z, lane, 2);
  exchange(words.y, words.w, lane, 2);
  return words;
}

// The row of y for a token of a dense GEMM.
struct SameRow {
  __device__ int operator()(int token) const { return token; }
};

// A strip of finished outputs in registers. It is converted 32 columns at a time and stored in
// chunks of four blocks, so that a kernel can spread the stores over its next tile.
template <int kSumColumns, bool kSwapped>
struct Strip {
  static_assert(kSumColumns % 16 == 0 && (kRowsPerChannel == 1 || !kSwapped));
  // A gate may leave the last chunk half empty.
  static constexpr int kColumns = kSumColumns / kRowsPerChannel, kChunks = ceil_div(kColumns, 16);

  // 16-bit outputs: a word for each block, in the order of the chunks.
  // 32-bit outputs: in the order of the sums.
  uint32_t words[kOutIsHalf ? 4 * kChunks : kColumns / 2];

  // Whether a chunk's blocks lie side by side in y. Otherwise they are two by two.
  __device__ static constexpr bool is_wide(int chunk) { return !kSwapped && (chunk | 1) < kChunks; }

  // Fills `chunk`, which is even, and the next. `corner` is the strip's, within `terms`.
  template <class TileTerms>
  __device__ void convert(int chunk, const Sum (&sums)[kSumColumns / 2], const TileTerms& terms,
                          int2 corner, int lane) {
#pragma unroll
    for (int j = 2 * chunk; j < min(2 * chunk + 4, 2 * kChunks); ++j) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        [[maybe_unused]] float values[2] = {};
#pragma unroll
        for (int e = 0; e < (8 * j < kColumns ? 2 : 0); ++e) {
          const int i = 4 * j + 2 * h + e;
          const int2 at = corner + place(i, lane);
          const auto sum = [&](int row) { return sums[i + row * kColumns / 2]; };
          if constexpr (kOutIsHalf) {
            values[e] = dequantize(sum, terms.tokens[at.x], terms.channels[at.y]);
          } else {
            words[i] = output_bits(sum, terms.tokens[at.x], terms.channels[at.y]);
          }
        }
        if constexpr (kOutIsHalf) {
          const int at = kSwapped ? 2 * j + h : 4 * chunk + (is_wide(chunk) ? 4 : 2) * h + j % 4;
          words[at] = pack_halves<kOutDtype>(values[0], values[1]);
        }
      }
    }
  }

  // `corner` is the strip's, within y. `chunk` must be a constant. Only with WHOLE_VECTORS may
  // `row_of` send tokens to other rows.
  template <class RowOf = SameRow>
  __device__ void store(int chunk, const Gemm& gemm, int2 corner, int lane,
                        RowOf row_of = {}) const {
    __builtin_assume(lane >= 0);
    if constexpr (kOutIsHalf) {
      // Lane 4g + t gets row g of the chunk's block t. That row is a token's eight channels if
      // they can be stored at once, and else a channel's eight tokens.
      const auto word = [&](int i) {
        const uint32_t own = words[4 * chunk + i];
        return kSwapped == bool(WHOLE_VECTORS) ? transpose_block(own) : own;
      };
      const uint4 row = transpose_quad({word(0), word(1), word(2), word(3)}, lane);
      const int2 within = block_place(chunk, lane % 4), block = corner + within;
      if (kColumns % 16 && within.y >= kColumns) return;
      if constexpr (WHOLE_VECTORS) {
        store_vector(gemm, row_of(block.x + lane / 4), block.y, row);
      } else {
        store_column(gemm, block.x, block.y + lane / 4, row);
      }
    } else if constexpr (WHOLE_VECTORS && !kSwapped) {
      // Neighbouring lanes trade pairs, so that each has four channels of one token.
#pragma unroll
      for (int i = 8 * chunk; i < min(8 * chunk + 8, kColumns / 2); i += 4) {
        uint4 row = {words[i], words[i + 1], words[i + 2], words[i + 3]};
        exchange(row.x, row.z, lane, 1);
        exchange(row.y, row.w, lane, 1);
        store_vector(gemm, row_of(corner.x + lane / 4 + lane % 2 * 8),
                     corner.y + lane % 4 / 2 * 4 + 2 * i, row);
      }
    } else {
#pragma unroll
      for (int i = 8 * chunk; i < min(8 * chunk + 8, kColumns / 2); ++i) {
        const int2 at = corner + place(i, lane);
        store_one(gemm, at.x, at.y, words[i]);
      }
    }
  }

  // The first token and channel of one of a chunk's four blocks, from the strip's corner.
  __device__ static int2 block_place(int chunk, int block) {
    if (is_wide(chunk)) return {chunk % 2 * 8, block * 8 + chunk / 2 * 32};
    return int2{block / 2 * 8, block % 2 * 8} +
           (kSwapped ? int2{16 * chunk, 0} : int2{0, 16 * chunk});
  }

  // The token and channel of sums[i], from the strip's corner.
  __device__ static int2 place(int i, uint32_t lane) {
    const int row = i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    return kSwapped ? int2{column, row} : int2{row, column};
  }
};

// Converts a warp's strips, and stores them unless `deferred`. `offset(strip)` is a strip's place
// in the tile. The strips take turns, so that the terms they share are held only briefly.
template <int kStrips, int kColumns, bool kSwapped, class TileTerms, class Offset,
          class RowOf = SameRow>
__device__ inline void finish_strips(Strip<kColumns, kSwapped> (&strips)[kStrips],
                                     const Sum (&sums)[kStrips][kColumns / 2],
                                     const TileTerms& terms, const Gemm& gemm, int2 tile,
                                     Offset offset, int lane, bool deferred = false,
                                     RowOf row_of = {}) {
  constexpr int kChunks = Strip<kColumns, kSwapped>::kChunks;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      strips[i].convert(chunk, sums[i], terms, offset(i), lane);
      if (deferred) continue;
      strips[i].store(chunk, gemm, tile + offset(i), lane, row_of);
      if (chunk + 1 < kChunks) strips[i].store(chunk + 1, gemm, tile + offset(i), lane, row_of);
    }
  }
}
