// For a few tokens, where the time is that of reading the weights once. sm_80 and later.
//
// A block owns TILE_N channels, so few that even a small layer fills every SM, and its WARPS
// warps share out K. The weights go from memory straight to registers, DEPTH loads ahead, and
// are the 16-row operand of the MMA; the tokens are its 8 columns.
//
// A lane loads 16 adjacent bytes, which is not the order in K that the MMA expects. Both operands
// are permuted alike, so the sum is the same.
//
// Quantising x in here, in every block, would save a launch, but it is slower even for one token.
//
// Needs M <= TILE_M, and int8 rows that start on 16 bytes.
#include "common/mma.cuh"
#include "gemm/gemm.cuh"

constexpr int kThreads = WARPS * kWarpSize;
constexpr int kTokenGroups = TILE_M / 8, kChannelGroups = TILE_N / 8;
constexpr int kStepK = 64;  // A quad's four loads.
constexpr int kOutputRounds = ceil_div(TILE_M * TILE_N, kThreads);
static_assert(TILE_M % 8 == 0 && TILE_N % 16 == 0 && kThreads % TILE_N == 0);

// Weights are used once, so they stay out of L1, where x lives.
__device__ inline uint4 load_weights(const int8_t* from, bool wanted) {
  uint4 words = {};
  if (wanted) {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
  }
  return words;
}

// The products of the last K % 16 inputs, which make no whole load.
__device__ inline int sum_of_tail(const Gemm& gemm, int token, int channel) {
  if (gemm.k % 16 == 0 || token >= gemm.m || channel >= gemm.n) return 0;
  const int first = gemm.k / 16 * 16;
  const int8_t* const x = gemm.x + token * gemm.x_stride + first;
  const int8_t* const w = gemm.w + channel * gemm.w_stride + first;
  int sum = 0;
#pragma unroll 1
  for (int at = 0; at < gemm.k % 16; at += 4) {
#pragma unroll
    for (int i = at; i < at + 4; ++i) sum += i < gemm.k % 16 ? x[i] * w[i] : 0;
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) decode(const __grid_constant__ Gemm gemm) {
  __shared__ int partial_sums[WARPS][TILE_M][TILE_N + 4];  // Padded against bank conflicts.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first_channel = blockIdx.x * TILE_N, whole_k = gemm.k / 16 * 16;

  uint4 w[DEPTH][kChannelGroups], x[DEPTH][kTokenGroups];
  const auto fetch_w = [&](int slot, int k) {
#pragma unroll
    for (int i = 0; i < kChannelGroups; ++i) {
      const int channel = min(first_channel + 8 * i + lane / 4, gemm.n - 1);
      w[slot][i] = load_weights(gemm.w + channel * gemm.w_stride + k, k < whole_k);
    }
  };
  const auto fetch_x = [&](int slot, int k) {
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) {
      const int token = 8 * j + lane / 4;
      const auto* from = reinterpret_cast<const uint4*>(gemm.x + token * gemm.x_stride + k);
      x[slot][j] = token < gemm.m && k < whole_k ? *from : uint4{};
    }
  };

  constexpr int kRoundK = WARPS * DEPTH * kStepK;
  const int lane_k = warp * DEPTH * kStepK + lane % 4 * 16;
  if (!gemm.constant_weights) wait_for_previous_kernel(gemm.constant_weights);
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) fetch_w(slot, lane_k + slot * kStepK);
  if (gemm.constant_weights) wait_for_previous_kernel(gemm.constant_weights);
#pragma unroll
  for (int slot = 0; slot < DEPTH; ++slot) fetch_x(slot, lane_k + slot * kStepK);

  const int out_channel = threadIdx.x % TILE_N;
  const auto out_token = [](int round) { return (round * kThreads + threadIdx.x) / TILE_N; };
  const ChannelTerms channel_terms = load_channel_terms(gemm, first_channel + out_channel);
  TokenTerms token_terms[kOutputRounds];
  int tails[kOutputRounds];
#pragma unroll
  for (int round = 0; round < kOutputRounds; ++round) {
    token_terms[round] = load_token_terms(gemm, out_token(round));
    tails[round] = sum_of_tail(gemm, out_token(round), first_channel + out_channel);
  }

  int sums[kChannelGroups / 2][kTokenGroups][4] = {};
  for (int round_k = 0; round_k < whole_k; round_k += kRoundK) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
#pragma unroll
      for (int i = 0; i < kChannelGroups / 2; ++i) {
        const uint4 top = w[slot][2 * i], bottom = w[slot][2 * i + 1];
#pragma unroll
        for (int j = 0; j < kTokenGroups; ++j) {
          mma_16x8x32(sums[i][j], {top.x, bottom.x, top.y, bottom.y}, x[slot][j].x, x[slot][j].y);
          mma_16x8x32(sums[i][j], {top.z, bottom.z, top.w, bottom.w}, x[slot][j].z, x[slot][j].w);
        }
      }
      const int next_k = round_k + kRoundK + lane_k + slot * kStepK;
      fetch_w(slot, next_k);
      fetch_x(slot, next_k);
    }
  }

#pragma unroll
  for (int i = 0; i < kChannelGroups / 2; ++i) {
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int token = 8 * j + lane % 4 * 2 + e % 2, channel = 16 * i + e / 2 * 8 + lane / 4;
        partial_sums[warp][token][channel] = sums[i][j][e];
      }
    }
  }
  __syncthreads();

#pragma unroll
  for (int round = 0; round < kOutputRounds; ++round) {
    const int token = out_token(round);
    if (token >= gemm.m) break;
    int sum = tails[round];
#pragma unroll
    for (int part = 0; part < WARPS; ++part) sum += partial_sums[part][token][out_channel];
    store_one(gemm, token, first_channel + out_channel,
              output_bits(sum, token_terms[round], channel_terms));
  }
}
