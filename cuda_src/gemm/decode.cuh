// A GEMM's tile for a few tokens, where the time is that of reading the weights once.
//
// A block owns TILE_N rows of w, so few that even a small layer fills every SM, and its WARPS
// warps share out K. The weights go from memory straight to registers, DEPTH loads ahead, and
// are the 16-row operand of the MMA; up to TILE_M tokens are its columns.
//
// A lane loads 16 adjacent bytes, which is not the order in K that the MMA expects. Both operands
// are permuted alike, so the sum is the same.
//
// Needs rows that start on 16 bytes, and for fp8 that end on them too.
#pragma once

#include "common/mma.cuh"
#include "gemm/gemm.cuh"

constexpr int kThreads = WARPS * kWarpSize, kTileChannels = TILE_N / kRowsPerChannel;
constexpr int kTokenGroups = TILE_M / 8, kRowGroups = TILE_N / 8;
constexpr int kStepK = 64;  // A quad's four loads.
constexpr int kOutputRounds = ceil_div(TILE_M * kTileChannels, kThreads);
static_assert(TILE_M % 8 == 0 && TILE_N % 16 == 0 && kThreads % TILE_N == 0);

// The products of the last K % 16 inputs, which make no whole load.
__device__ inline int sum_of_tail(const Gemm& gemm, const int8_t* x, const int8_t* w) {
  const int first = gemm.k / 16 * 16;
  int sum = 0;
#pragma unroll 1
  for (int at = first; at < gemm.k; at += 4) {
#pragma unroll
    for (int i = at; i < at + 4; ++i) sum += i < gemm.k ? x[i] * w[i] : 0;
  }
  return sum;
}

// One step of 16 rows of w by 8 tokens.
__device__ inline void multiply(Sum (&sums)[4], uint4 top, uint4 bottom, uint4 x) {
  Sum partial[4] = {};  // The tensor cores would cut a long fp8 sum off at about 14 bits.
  Sum* const to = kIsInt8 ? sums : partial;
  mma_16x8x32(to, {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
  mma_16x8x32(to, {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
#pragma unroll
  for (int i = 0; i < (kIsInt8 ? 0 : 4); ++i) sums[i] += partial[i];
}

// `tokens` has their `count`, and each one's `in_row` of x and `out_row`. `weights` are those of
// `group`. `before_x` is called once the first of them are on their way.
template <class Tokens, class BeforeX>
__device__ inline void decode_tile(const Gemm& gemm, const int8_t* weights, int group,
                                   int first_channel, const Tokens& tokens, BeforeX before_x) {
  __shared__ Sum partial_sums[WARPS][TILE_M][TILE_N + 4];  // Padded against bank conflicts.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int whole_k = gemm.k / 16 * 16;
  const auto w_row = [&](int i) {
    return weights + weight_row<TILE_N>(gemm, first_channel, i) * gemm.w_stride;
  };
  const auto x_row = [&](int token) { return gemm.x + tokens.in_row(token) * gemm.x_stride; };

  uint4 w[DEPTH][kRowGroups], x[DEPTH][kTokenGroups];
  const int8_t *w_rows[kRowGroups], *x_rows[kTokenGroups];
  const auto fetch_w = [&](int slot, int k) {
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      w[slot][i] = {};
      if (k < whole_k) w[slot][i] = load_streaming(w_rows[i] + k);
    }
  };
  const auto fetch_x = [&](int slot, int k) {
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) {
      const bool is_inside = 8 * j + lane / 4 < tokens.count && k < whole_k;
      x[slot][j] = is_inside ? *reinterpret_cast<const uint4*>(x_rows[j] + k) : uint4{};
    }
  };

  constexpr int kRoundK = WARPS * DEPTH * kStepK;
  const int lane_k = warp * DEPTH * kStepK + lane % 4 * 16;
#pragma unroll
  for (int i = 0; i < kRowGroups; ++i) w_rows[i] = w_row(8 * i + lane / 4);
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) fetch_w(slot, lane_k + slot * kStepK);
#pragma unroll
  for (int j = 0; j < kTokenGroups; ++j) x_rows[j] = x_row(8 * j + lane / 4);
  before_x();
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) fetch_x(slot, lane_k + slot * kStepK);

  // Each thread finishes one channel of some tokens.
  const int channel = threadIdx.x % kTileChannels;
  const auto out_token = [](int round) {
    return int(round * kThreads + threadIdx.x) / kTileChannels;
  };
  const ChannelTerms channel_terms = load_channel_terms(gemm, first_channel + channel, group);
  TokenTerms token_terms[kOutputRounds];
  int tails[kOutputRounds][kRowsPerChannel] = {};
#pragma unroll
  for (int round = 0; round < kOutputRounds; ++round) {
    const int token = out_token(round);
    token_terms[round] =
        load_token_terms(gemm, token < tokens.count ? tokens.in_row(token) : gemm.m);
#pragma unroll
    for (int row = 0; row < kRowsPerChannel; ++row) {
      if (kIsInt8 && whole_k < gemm.k && token < tokens.count) {
        tails[round][row] = sum_of_tail(gemm, x_row(token), w_row(row * kTileChannels + channel));
      }
    }
  }

  Sum sums[kRowGroups / 2][kTokenGroups][4] = {};
#pragma unroll 1
  for (int round_k = 0; round_k < whole_k; round_k += kRoundK) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
#pragma unroll
      for (int i = 0; i < kRowGroups / 2; ++i) {
#pragma unroll
        for (int j = 0; j < kTokenGroups; ++j) {
          multiply(sums[i][j], w[slot][2 * i], w[slot][2 * i + 1], x[slot][j]);
        }
      }
      const int next_k = round_k + kRoundK + lane_k + slot * kStepK;
      fetch_w(slot, next_k);
      fetch_x(slot, next_k);
    }
  }

#pragma unroll
  for (int i = 0; i < kRowGroups / 2; ++i) {
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int token = 8 * j + lane % 4 * 2 + e % 2, row = 16 * i + e / 2 * 8 + lane / 4;
        partial_sums[warp][token][row] = sums[i][j][e];
      }
    }
  }
  __syncthreads();

#pragma unroll
  for (int round = 0; round < kOutputRounds; ++round) {
    const int token = out_token(round);
    if (token >= tokens.count) break;
    const auto sum = [&](int row) {
      Sum total = tails[round][row];
#pragma unroll
      for (const auto& of_warp : partial_sums)
        total += of_warp[token][row * kTileChannels + channel];
      return total;
    };
    store_one(gemm, tokens.out_row(token), first_channel + channel,
              output_bits(sum, token_terms[round], channel_terms));
  }
}
