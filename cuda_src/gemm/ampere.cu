// The kernel for any GPU from sm_80 on: cp.async into a ring of STAGES buffers, then mma.sync.
//
// A block of WARPS_M x WARPS_N warps owns one TILE_M x TILE_N tile of y. Rows of x and w must
// start on 16 bytes.
#include "common/mma.cuh"
#include "gemm/strips.cuh"

constexpr int kThreads = WARPS_M * WARPS_N * kWarpSize;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kStrips = kWarpM / 16;
constexpr int kPiecesPerRow = TILE_K / 16;
constexpr int kStageBytes = (TILE_M + TILE_N) * TILE_K;
constexpr int kRasterBand = 1024 / TILE_M;
static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && (TILE_K == 64 || TILE_K % 128 == 0));

// Where a row's piece of 16 bytes lies. The XOR puts the eight rows that ldmatrix reads at once
// in different banks.
__device__ inline uint32_t piece_offset(uint32_t row, uint32_t piece) {
  return row * TILE_K + (piece ^ (TILE_K == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// Copies kRows x TILE_K bytes from (first_row, first_k) on, with zeros past the matrix's edges.
template <int kRows>
__device__ inline void fetch(uint8_t* tile, const int8_t* matrix, int64_t stride, int rows, int k,
                             int first_row, int first_k) {
  constexpr int kPieces = kRows * kPiecesPerRow;
#pragma unroll
  for (int round = 0; round < ceil_div(kPieces, kThreads); ++round) {
    const uint32_t index = round * kThreads + threadIdx.x;
    if (kPieces % kThreads && index >= kPieces) break;
    const int row = index / kPiecesPerRow, piece = index % kPiecesPerRow;
    const int at_k = first_k + 16 * piece;
    const int bytes = first_row + row < rows ? max(0, min(16, k - at_k)) : 0;
    const int8_t* const from = bytes ? matrix + (first_row + row) * stride + at_k : matrix;
    copy_async(shared_address(tile + piece_offset(row, piece)), from, bytes);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) ampere(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) uint8_t stages[];
  __shared__ Terms<TILE_M, TILE_N> terms;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_token = warp / WARPS_N * kWarpM, warp_channel = warp % WARPS_N * kWarpN;
  const int2 tile =
      raster_tile(blockIdx.x, ceil_div(gemm.m, TILE_M), ceil_div(gemm.n, TILE_N), kRasterBand);
  const int token = tile.x * TILE_M, channel = tile.y * TILE_N;
  const int steps = ceil_div(gemm.k, TILE_K);

  const auto x_tile = [&](int step) { return stages + step % STAGES * kStageBytes; };
  const auto w_tile = [&](int step) { return x_tile(step) + TILE_M * TILE_K; };
  const auto fetch_step = [&](int step) {
    if (step < steps) {
      fetch<TILE_M>(x_tile(step), gemm.x, gemm.x_stride, gemm.m, gemm.k, token, step * TILE_K);
      fetch<TILE_N>(w_tile(step), gemm.w, gemm.w_stride, gemm.n, gemm.k, channel, step * TILE_K);
    }
    commit_copies();
  };

  wait_for_previous_kernel(gemm.constant_weights);
  for (int step = 0; step < STAGES - 1; ++step) fetch_step(step);
  TermsLoader<TILE_M, TILE_N, kThreads>(gemm, token, channel, threadIdx.x)
      .publish(terms, threadIdx.x);

  int sums[kStrips][kWarpN / 2] = {};
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // This step's buffer is full, and the last step's is free to refill.
    fetch_step(step + STAGES - 1);
    const uint32_t x_base = shared_address(x_tile(step)), w_base = shared_address(w_tile(step));
#pragma unroll
    for (int piece = 0; piece < kPiecesPerRow; piece += 2) {
      uint4 x[kStrips];
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        x[i] =
            load_blocks(x_base + piece_offset(warp_token + 16 * i + lane % 16, piece + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        const int row = warp_channel + 16 * j + lane / 16 * 8 + lane % 8;
        const uint4 w = load_blocks(w_base + piece_offset(row, piece + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          mma_16x8x32(&sums[i][8 * j], x[i], w.x, w.y);
          mma_16x8x32(&sums[i][8 * j + 4], x[i], w.z, w.w);
        }
      }
    }
  }
  __syncthreads();  // With K = 0, nothing above has ordered the terms.

  Strip<kWarpN, false> strips[kStrips];
  const auto offset = [&](int strip) { return int2{warp_token + 16 * strip, warp_channel}; };
  finish_strips(strips, sums, terms, gemm, {token, channel}, offset, lane);
}
