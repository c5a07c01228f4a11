// The kernel for sm_90: persistent and warp-specialised, on TMA and wgmma.
//
// Two producer threads stream x and w into the ring of ring.cuh. A third warp fetches each tile's
// scales and bias. The warpgroups multiply, and dequantise in registers. Without PINGPONG, a tile's
// stores are spread over the first steps of the next.
//
// Constant weights are fetched while the kernels before this one still run. A whole ring of loads
// would queue up ahead of theirs and slow them down, so only a window of stages is on its way.
// Prefetching weights into the L2 as well gains nothing, nor does admitting the next kernel later.
//
// From M = 64 to 512, tiles are small, and shared memory is the limit: TMA's writes and wgmma's
// reads share 128 bytes a cycle. A 64 x 128 tile then needs 96 cycles for MMAs that take 64.
// Split-K allows larger tiles, but adding up its parts costs more than they save, and Stream-K has
// the same cost. Two blocks on an SM each have half the ring, which is slower.
//
// Needs rows of x and w that start on 16 bytes.
#include "gemm/hopper_schedule.cuh"

// Finished outputs wait in registers beside the next tile's sums, if both fit.
constexpr bool kDefersStores =
    !PINGPONG && kOutIsHalf && kSums > 48 && kSumRegisters + kSums / 2 <= 192;
// Registers can be traded only between whole warpgroups. Without that, three more warps do,
// and a second block fits on the SM.
constexpr bool kTradesRegisters = GROUPS == 2 && kSumRegisters > 48;
constexpr int kThreads =
    GROUPS * kGroupThreads + (kTradesRegisters ? kGroupThreads : 3 * kWarpSize);
constexpr int kBlocksPerSm = GROUPS * kSumRegisters > 64 ? 1 : 2;

struct Arguments {
  TensorMap x_map, w_map;
  Gemm gemm;
  Schedule schedule;
};

// Larger tiles are not bound by memory, and their main loop is spared the test.
__device__ inline bool is_paced(const Schedule& schedule) {
  return TILE_M <= 64 && schedule.window;
}

// Streams one operand into the ring. Weights that are constant need not wait for the last kernel.
template <bool kWeights>
__device__ inline void produce(const Arguments& args, const Seat& seat, Shared& shared) {
  const Schedule& schedule = args.schedule;
  const Ring& ring = schedule.ring;
  const TensorMap& map = kWeights ? args.w_map : args.x_map;
  const int rows = kWeights ? TILE_N : ring.x_rows;
  const int slice = kWeights ? seat.at_m * (rows >> schedule.log_cluster_m)
                             : seat.at_n * (rows >> schedule.log_cluster_n);
  // Gates and ups lie apart in w. A block that shares w with no other loads a box of each.
  constexpr bool kIsGated = kWeights && kRowsPerChannel == 2;
  const int slice_row =
      kIsGated ? slice % kTileChannels + slice / kTileChannels * args.gemm.n : slice;
  const bool has_two_boxes = kIsGated && !schedule.log_cluster_m;
  const uint16_t blocks =
      kWeights ? seat.blocks_sharing_w(schedule) : seat.blocks_sharing_x(schedule);
  const int first_k = seat.at_k * ring.steps * TILE_K;
  int2 corner = seat.corner(schedule, seat.first_patch);
  Cursor cursor(ring, shared, (kWeights ? ring.x_rows : 0) + slice), oldest = cursor;
  const bool paces = kWeights && is_paced(schedule);
  int on_their_way = 0;
  const bool is_read_once = kWeights && schedule.reads_w_once;
  if (!kWeights || !args.gemm.constant_weights)
    wait_for_previous_kernel(args.gemm.constant_weights);

  const int patches = schedule.patches_m * schedule.patches_n;
  for (int patch = seat.first_patch; patch < patches;) {
    const int row = (kWeights ? corner.y : corner.x) + slice_row;
#pragma unroll 1
    for (int step = 0; step < ring.steps; ++step, cursor.advance(ring)) {
      if (paces && on_their_way == schedule.window) {
        oldest.stage->has_w.wait(oldest.parity);
        oldest.advance(ring);
      } else {
        ++on_their_way;
      }
      cursor.stage->empty.wait(cursor.parity ^ 1);
      Barrier& full = paces ? cursor.stage->has_w : cursor.stage->full;
      full.arrive_expecting(rows * TILE_K);
#pragma unroll
      for (int layer = 0; layer < kLayers; ++layer) {
        const uint32_t to = cursor.address + layer * ring.layer_bytes();
        const int k = first_k + step * TILE_K + layer * kBoxK;
        load_box(to, map, row, k, full, blocks, is_read_once);
        if (has_two_boxes)
          load_box(to + kTileChannels * kBoxK, map, row + args.gemm.n, k, full, blocks,
                   is_read_once);
      }
    }
    patch += schedule.clusters;
    if (patch < patches) corner = seat.corner(schedule, patch);
  }

  // Peers arrive on this block's barriers, so it must outlive their last release.
  if (kWeights && seat.peers > 1) {
#pragma unroll 1
    for (int i = 0; i < ring.stages; ++i, cursor.advance(ring)) {
      cursor.stage->empty.wait(cursor.parity ^ 1);
    }
  }
}

// These loads queue behind the ring's, so a consumer that waited for them would start late.
__device__ inline void fetch_terms(const Arguments& args, const Seat& seat, Shared& shared,
                                   int lane) {
  const Schedule& schedule = args.schedule;
  const int patches = schedule.patches_m * schedule.patches_n;
  wait_for_previous_kernel(args.gemm.constant_weights);
  for (int patch = seat.first_patch, turn = 0; patch < patches;
       patch += schedule.clusters, ++turn) {
    const int2 own = seat.corner(schedule, patch) + int2{lane, lane};
    const TermsLoader<TILE_M, kTileChannels, kWarpSize> loader(args.gemm, own);
    shared.terms_stages[turn & 1].empty.wait(~turn >> 1 & 1);
    loader.publish(shared.terms[turn & 1], lane);
    shared.terms_stages[turn & 1].full.arrive();
  }
}

// Four sums, to be moved at once.
union Four {
  Sum sums[4];
  uint4 words;
};

// Adds up a tile's splits of K through the cluster's shared memory, so no scratch memory is
// needed. Each warp's strips go to one of the blocks; returns whether that is this one.
// A cluster that splits K does a single patch, so the ring is free to receive them.
__device__ inline bool reduce_splits(Sum (&sums)[kStrips][kColumns / 2], const Schedule& schedule,
                                     const Seat& seat, int warp, int lane) {
  const int splits = 1 << schedule.log_split_k;
  const int warps_per_owner = kWarpsPerTile >> schedule.log_split_k;
  const int owner = (warp << schedule.log_split_k) / kWarpsPerTile;
  const auto inbox = [&](int sender) {
    const int slot = sender * warps_per_owner + (warp & warps_per_owner - 1);
    return reinterpret_cast<Four*>(ring_memory) + slot * (kSums / 4) * kWarpSize + lane;
  };
  Sum* const flat = &sums[0][0];

  meet_cluster();  // Every block has finished with its ring.
  if (owner != seat.at_k) {
    const int rank = seat.rank() + (owner - seat.at_k) * seat.peers;
    const uint32_t to = address_in_block(shared_address(inbox(seat.at_k)), rank);
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const Four part = {{flat[4 * i], flat[4 * i + 1], flat[4 * i + 2], flat[4 * i + 3]}};
      store_in_cluster(to + i * kWarpSize * 16, part.words);
    }
  }
  sync_cluster();
  if (owner != seat.at_k) return false;
#pragma unroll 1
  for (int other = 1; other < splits; ++other) {
    const Four* const from = inbox(seat.at_k ^ other);
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const Four part = from[i * kWarpSize];
#pragma unroll
      for (int e = 0; e < 4; ++e) flat[4 * i + e] += part.sums[e];
    }
  }
  return true;
}

__device__ inline void consume(const Arguments& args, const Seat& seat, Shared& shared, int warp) {
  const Gemm& gemm = args.gemm;
  const Schedule& schedule = args.schedule;
  const int lane = threadIdx.x % kWarpSize, steps = schedule.ring.steps;
  const int patches = schedule.patches_m * schedule.patches_n;
  Multiplier multiplier(schedule.ring, shared, warp, seat.first_peer, seat.peers);
  const auto strip_offset = [&](int strip) { return multiplier.strip_offset(strip); };
  const auto multiply = [&](int step) {
    if (is_paced(schedule)) multiplier.cursor.stage->has_w.wait(multiplier.cursor.parity);
    multiplier.multiply(step);
  };

  using Output = Strip<kColumns, SWAPPED>;
  Output outputs[kStrips];
  int2 output_corner = {};
  bool stores_are_due = false;
  constexpr int kTurns = PINGPONG ? 2 : 1;
  wait_for_previous_kernel(gemm.constant_weights);
  for (int turn = PINGPONG ? multiplier.group() : 0;; turn += kTurns) {
    const int patch = seat.first_patch + turn * schedule.clusters;
    if (patch >= patches) break;
    const int2 corner = seat.corner(schedule, patch);
    const bool is_last = patch + schedule.clusters >= patches;
    multiplier.begin_tile(turn);

    int step = 0;
    if (kDefersStores && stores_are_due) {
#pragma unroll
      for (int chunk = 0; chunk < kStrips * Output::kChunks; ++chunk) {
        if (step < steps) multiply(step++);
        const int strip = chunk / Output::kChunks;
        outputs[strip].store(chunk % Output::kChunks, gemm, output_corner + strip_offset(strip),
                             lane);
      }
    }
#pragma unroll 1
    for (; step < steps; ++step) multiply(step);
    if (!is_last) multiplier.pass_turn();

    shared.terms_stages[turn & 1].full.wait(turn >> 1 & 1);
    multiplier.wait_for_sums();
    auto& sums = multiplier.sums;
    if (!PINGPONG && schedule.log_split_k && !reduce_splits(sums, schedule, seat, warp, lane))
      break;
    output_corner = corner;
    stores_are_due = kDefersStores && !is_last;
    const auto finish = [&](bool deferred) {
      finish_strips(outputs, sums, shared.terms[turn & 1], gemm, corner, strip_offset, lane,
                    deferred);
    };
    stores_are_due ? finish(true) : finish(false);
    shared.terms_stages[turn & 1].empty.arrive();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    hopper(const __grid_constant__ Arguments args) {
  __shared__ Shared shared;
  const Seat seat(args.schedule);
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int lane = threadIdx.x % kWarpSize;
  constexpr int kProducerWarp = 4 * GROUPS;

  if (warp == kProducerWarp && lane == 0) {
    prefetch_tensor_map(args.w_map);
    prefetch_tensor_map(args.x_map);
  }
  const int producers = is_paced(args.schedule) ? 1 : 2;
  shared.init(warp, producers, seat.peers, /*terms_producers=*/kWarpSize);
  __syncthreads();
  if (seat.peers > 1) meet_cluster();

  if (warp >= kProducerWarp) {
    if constexpr (kTradesRegisters) shrink_registers<40>();
    if (warp == kProducerWarp) {
      if (elect_one_lane()) produce<true>(args, seat, shared);
    } else if (warp == kProducerWarp + 1) {
      if (elect_one_lane()) produce<false>(args, seat, shared);
    } else if (warp == kProducerWarp + 2) {
      fetch_terms(args, seat, shared, lane);
    }
    if (args.schedule.log_split_k) {  // The two meetings of reduce_splits.
      __syncwarp();
      meet_cluster();
      meet_cluster();
    }
  } else {
    if constexpr (kTradesRegisters) grow_registers<232>();
    consume(args, seat, shared, warp);
  }
}
