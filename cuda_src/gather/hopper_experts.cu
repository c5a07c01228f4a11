// int8 experts on sm_90: persistent blocks walk the tiles that route.cu has listed.
//
// The ring and the MMAs are gemm/ring.cuh's. TMA streams the weights, but it cannot gather. So the
// producing warpgroup copies the rows of x with cp.async, into the layout that TMA would give them.
//
// Needs rows of x, w and the output that start and end on 16 bytes.
#include "gather/routing.cuh"
#include "gemm/ring.cuh"

constexpr int kThreads = (GROUPS + 1) * kGroupThreads;
constexpr int kBand = 16;  // See raster_tile.
static_assert(kIsInt8 && WHOLE_VECTORS && !SWAPPED && TILE_M <= kGroupThreads);

struct Arguments {
  TensorMap w_map;  // The rows of all groups.
  Gemm gemm;        // Of the first group, with a token for each slot.
  Sorted sorted;
  Ring ring;
  int w_group_rows, slots_per_row;
};

struct Tile {
  int group, channel;
  int first, count;  // Its part of the sorted slots.
};

// A group's tiles are adjacent in the order, so that its rows and weights are shared in L2.
struct Tiles {
  const Sorted& sorted;
  const uint32_t across, count;

  __device__ explicit Tiles(const Arguments& args)
      : sorted(args.sorted),
        across(ceil_div(args.gemm.n, kTileChannels)),
        count(sorted.without_expert().first_tile * across) {}

  __device__ Group group_of(uint32_t index) const { return sorted.group_of_tile(index / across); }

  __device__ Tile within(const Group& group, uint32_t index) const {
    const int2 at = raster_tile(index - group.first_tile * across, ceil_div(group.count, TILE_M),
                                across, kBand);
    const int first = at.x * TILE_M;
    return {group.index, at.y * kTileChannels, group.first + first,
            min(TILE_M, group.count - first)};
  }
};

// Each thread looks after one row of a tile, and eight lanes copy one together.
__device__ inline void produce(const Arguments& args, const Tiles& tiles, Shared& shared,
                               int (&out_rows)[2][TILE_M]) {
  constexpr int kPieces = kBoxK / 16, kRowsPerRound = kWarpSize / kPieces;
  const Gemm& gemm = args.gemm;
  const Ring& ring = args.ring;
  const int thread = threadIdx.x % kGroupThreads, lane = thread % kWarpSize, piece = lane % kPieces;
  const int first_row = thread - lane + lane / kPieces;
  const bool streams_w = thread == kGroupThreads - kWarpSize;
  Cursor cursor(ring, shared);
  Group group = tiles.group_of(blockIdx.x);

  for (uint32_t index = blockIdx.x, turn = 0; index < tiles.count; index += gridDim.x, ++turn) {
    const Tile tile = tiles.within(group, index);
    const int slot = thread < tile.count ? args.sorted.slots[tile.first + thread] : gemm.m;
    if (index + gridDim.x < tiles.count) group = tiles.group_of(index + gridDim.x);
    const uint32_t token = uint32_t(slot) / uint32_t(args.slots_per_row);
    const TermsLoader<TILE_M, kTileChannels, kGroupThreads> terms(
        gemm, {slot < gemm.m ? int(token) : gemm.m, tile.channel + thread}, tile.group);
    uint32_t tokens[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      tokens[i] = __shfl_sync(kAllLanes, token, i * kRowsPerRound + lane / kPieces);

#pragma unroll 1
    for (int step = 0; step < ring.steps; ++step, cursor.advance(ring)) {
      cursor.stage->empty.wait(cursor.parity ^ 1);
      Barrier& full = cursor.stage->full;
      if (streams_w) full.arrive_expecting(TILE_N * TILE_K);
#pragma unroll
      for (int layer = 0; layer < kLayers; ++layer) {
        const uint32_t to = cursor.address + layer * ring.layer_bytes();
        const int k = step * TILE_K + layer * kBoxK;
        if (streams_w) {
#pragma unroll
          for (int i = 0; i < kRowsPerChannel; ++i) {
            const int row = tile.group * args.w_group_rows + i * gemm.n + tile.channel;
            load_box(to + (TILE_M + i * kTileChannels) * kBoxK, args.w_map, row, k, full);
          }
        }
        // What is not copied does no harm: past K the weights are zero, and other rows are not
        // stored.
        const int8_t* const from = gemm.x + k + 16 * piece;
        const int rows = k + 16 * piece < gemm.k ? tile.count : 0;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          const int row = first_row + i * kRowsPerRound;
          copy_whole_async(to + row * kBoxK + (piece ^ row % 8) * 16,
                           from + uint64_t{tokens[i]} * uint32_t(gemm.x_stride), row < rows);
        }
      }
      full.arrive_after_copies();
    }

    shared.terms_stages[turn & 1].empty.wait(~turn >> 1 & 1);
    terms.publish(shared.terms[turn & 1], thread);
    if (thread < TILE_M) out_rows[turn & 1][thread] = slot;
    shared.terms_stages[turn & 1].full.arrive();
  }
  commit_copies();
  wait_for_copies<0>();  // A thread must outlive its copies' arrivals.
}

__device__ inline void consume(const Arguments& args, const Tiles& tiles, Shared& shared,
                               const int (&out_rows)[2][TILE_M], int warp) {
  Multiplier multiplier(args.ring, shared, warp);
  const auto strip_offset = [&](int strip) { return multiplier.strip_offset(strip); };
  for (uint32_t turn = PINGPONG ? multiplier.group() : 0;; turn += PINGPONG ? 2 : 1) {
    const uint32_t index = blockIdx.x + turn * gridDim.x;
    if (index >= tiles.count) break;
    const Tile tile = tiles.within(tiles.group_of(index), index);
    multiplier.begin_tile(turn);
    // The last tile of a group often needs only its first 64 rows.
    if (TILE_M == 64 ||
        __shfl_sync(kAllLanes, tile.count, 0) > multiplier.group_row() + kGroupRows - 64) {
#pragma unroll 1
      for (int step = 0; step < args.ring.steps; ++step) multiplier.multiply<kStrips, true>(step);
      if (index + gridDim.x < tiles.count) multiplier.pass_turn();
      multiplier.wait_for_sums();
    } else {
#pragma unroll 1
      for (int step = 0; step < args.ring.steps; ++step)
        multiplier.multiply<kStrips - 1, true>(step);
      if (index + gridDim.x < tiles.count) multiplier.pass_turn();
      multiplier.wait_for_sums();
    }

    shared.terms_stages[turn & 1].full.wait(turn >> 1 & 1);
    Strip<kColumns, false> outputs[kStrips];
    finish_strips(outputs, multiplier.sums, shared.terms[turn & 1], args.gemm, {0, tile.channel},
                  strip_offset, threadIdx.x % kWarpSize, false,
                  [&](int token) { return out_rows[turn & 1][token]; });
    shared.terms_stages[turn & 1].empty.arrive();
  }
}

__device__ inline void zero_rows_without_expert(const Arguments& args) {
  const Group group = args.sorted.without_expert();
  constexpr int kChannels = kOutIsHalf ? 8 : 4;
  for (int i = blockIdx.x; i < group.count; i += gridDim.x) {
    const int slot = args.sorted.slots[group.first + i];
    for (int channel = threadIdx.x % kGroupThreads * kChannels; channel < args.gemm.n;
         channel += kGroupThreads * kChannels) {
      store_vector(args.gemm, slot, channel, {});
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_experts(const __grid_constant__ Arguments args) {
  __shared__ Shared shared;
  __shared__ int out_rows[2][TILE_M];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp == 4 * GROUPS && elect_one_lane()) prefetch_tensor_map(args.w_map);
  shared.init(warp, /*producers=*/kGroupThreads + 1, /*peers=*/1,
              /*terms_producers=*/kGroupThreads);
  __syncthreads();
  wait_for_previous_kernel(/*admit_next=*/true);

  const Tiles tiles(args);
  if (warp >= 4 * GROUPS) {
    if constexpr (GROUPS == 2) shrink_registers<72>();
    if (blockIdx.x < tiles.count) produce(args, tiles, shared, out_rows);
    zero_rows_without_expert(args);
  } else {
    if constexpr (GROUPS == 2) grow_registers<216>();
    consume(args, tiles, shared, out_rows, warp);
  }
}
