// The kernel for any GPU from sm_80 on: cp.async into a ring of STAGES buffers, then mma.sync.
//
// A block of WARPS_M x WARPS_N warps owns TILE_M tokens and TILE_N rows of w. A warp loads the
// operands of its next 32 inputs while it multiplies the present ones, across steps too, so that
// its MMAs need not wait at the barrier.
//
// Rows of x and w must start on 16 bytes.
#include "gemm/strips.cuh"

constexpr int kThreads = WARPS_M * WARPS_N * kWarpSize, kTileChannels = TILE_N / kRowsPerChannel;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kStrips = kWarpM / 16, kSlices = TILE_K / 32;
constexpr int kPiecesPerRow = TILE_K / 16, kRowsPerRound = kThreads / kPiecesPerRow;
constexpr int kStageBytes = (TILE_M + TILE_N) * TILE_K;
constexpr int kRasterBand = 1024 / TILE_M;
static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && (TILE_K == 64 || TILE_K % 128 == 0));
static_assert(kRowsPerRound % 8 == 0 && TILE_M % kRowsPerRound == 0 && TILE_N % kRowsPerRound == 0);

// Where a row's piece of 16 bytes lies in a stage, which has the rows of x and then those of w.
// The XOR puts the eight rows that ldmatrix reads at once in different banks.
__device__ inline uint32_t piece_offset(uint32_t row, uint32_t piece) {
  return row * TILE_K + (piece ^ (TILE_K == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// A thread's share of the copies into a stage: the same piece of every kRowsPerRound-th row.
struct Fetcher {
  static constexpr int kXRounds = TILE_M / kRowsPerRound,
                       kRounds = kXRounds + TILE_N / kRowsPerRound;
  const int8_t* pieces[kRounds];
  uint32_t offset, piece_k;
  int tokens_left;  // Rows of x past the edge are left as they are; their sums are never stored.

  __device__ Fetcher(const Gemm& gemm, int2 corner) {
    const int row = threadIdx.x / kPiecesPerRow, piece = threadIdx.x % kPiecesPerRow;
    offset = piece_offset(row, piece), piece_k = 16 * piece, tokens_left = gemm.m - corner.x - row;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int at = row + (i < kXRounds ? i : i - kXRounds) * kRowsPerRound;
      pieces[i] = piece_k + (i < kXRounds
                                 ? gemm.x + (corner.x + at) * gemm.x_stride
                                 : gemm.w + weight_row<kWarpN>(gemm, corner.y, at) * gemm.w_stride);
    }
  }

  __device__ bool is_inside(int i) const {
    return i >= kXRounds || i * kRowsPerRound < tokens_left;
  }
  __device__ uint32_t place(int i) const { return offset + i * kRowsPerRound * TILE_K; }

  __device__ void fetch(uint32_t stage, uint32_t first_k, bool is_wanted) const {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      copy_whole_async(stage + place(i), pieces[i] + first_k, is_wanted && is_inside(i));
    }
    commit_copies();
  }

  // The step in which K ends, filled up with zeros.
  __device__ void fetch_end(uint32_t stage, int first_k, int k) const {
    const int bytes = max(0, min(16, k - first_k - int(piece_k)));
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (is_inside(i))
        copy_async(stage + place(i), bytes ? pieces[i] + first_k : pieces[i] - piece_k, bytes);
    }
    commit_copies();
  }
};

// A warp's operands for a slice of 32 inputs.
struct Slice {
  uint4 x[kStrips], w[kWarpN / 16];

  // `offsets` are this lane's in the first slice, for x and for w.
  __device__ void load(uint32_t stage, uint2 offsets, int slice) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i)
      x[i] = load_blocks(stage + (offsets.x ^ 32 * slice) + 16 * i * TILE_K);
#pragma unroll
    for (int j = 0; j < kWarpN / 16; ++j)
      w[j] = load_blocks(stage + (offsets.y ^ 32 * slice) + 16 * j * TILE_K);
  }

  // To and fro, so that each MMA shares an operand with the one before.
  __device__ void multiply(int (&sums)[kStrips][kWarpN / 2]) const {
#pragma unroll
    for (int j = 0; j < kWarpN / 8; ++j) {
      const uint4 pair = w[j / 2];
#pragma unroll
      for (int turn = 0; turn < kStrips; ++turn) {
        const int i = j % 2 ? kStrips - 1 - turn : turn;
        mma_16x8x32(&sums[i][4 * j], x[i], j % 2 ? pair.z : pair.x, j % 2 ? pair.w : pair.y);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) ampere(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) uint8_t ring[];
  __shared__ Terms<TILE_M, kTileChannels> terms;
  const int thread = threadIdx.x, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_token = warp / WARPS_N * kWarpM, warp_row = warp % WARPS_N * kWarpN;
  const int2 tile = raster_tile(blockIdx.x, ceil_div(gemm.m, TILE_M),
                                ceil_div(gemm.n, kTileChannels), kRasterBand);
  const int2 corner = {tile.x * TILE_M, tile.y * kTileChannels};
  const uint2 offsets = {piece_offset(warp_token + lane % 16, lane / 16),
                         piece_offset(TILE_M + warp_row + lane / 16 * 8 + lane % 8, lane / 8 % 2)};
  const uint32_t first_stage = shared_address(ring);
  const Fetcher fetcher(gemm, corner);

  // Integers add up alike in any order. So the end of K comes first, and all later steps are whole.
  const int steps = ceil_div(gemm.k, TILE_K);
  wait_for_previous_kernel(gemm.constant_weights);
  if (steps) fetcher.fetch_end(first_stage, (steps - 1) * TILE_K, gemm.k);
#pragma unroll 1
  for (int step = 1; step < STAGES; ++step) {
    fetcher.fetch(first_stage + step * kStageBytes, (step - 1) * TILE_K, step < steps);
  }
  TermsLoader<TILE_M, kTileChannels, kThreads>(gemm, corner + int2{thread, thread})
      .publish(terms, thread);
  wait_for_copies<STAGES - 1>();
  __syncthreads();

  int sums[kStrips][kWarpN / 2] = {};
  uint32_t stage = first_stage;
  Slice slices[2];
  slices[0].load(stage, offsets, 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int slice = 0; slice < kSlices - 1; ++slice) {
      slices[~slice & 1].load(stage, offsets, slice + 1);
      slices[slice & 1].multiply(sums);
    }
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // The next stage is full, and all warps have this one in registers.
    const uint32_t drained = stage;
    stage = stage == first_stage + (STAGES - 1) * kStageBytes ? first_stage : stage + kStageBytes;
    slices[0].load(stage, offsets, 0);
    fetcher.fetch(drained, (step + STAGES - 1) * TILE_K, step + STAGES < steps);
    slices[1].multiply(sums);
  }

  Strip<kWarpN, false> strips[kStrips];
  const auto offset = [&](int strip) {
    return int2{warp_token + 16 * strip, warp_row / kRowsPerChannel};
  };
  finish_strips(strips, sums, terms, gemm, corner, offset, lane);
}
