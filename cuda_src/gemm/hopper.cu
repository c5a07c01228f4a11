// The kernel for sm_90: persistent and warp-specialised, on TMA and wgmma.
//
// Two producer threads stream x and w, TILE_K bytes of K at a step, into a ring of stages.
// A third warp fetches each tile's scales and bias. GROUPS consumer warpgroups multiply
// and dequantise in registers.
//
// SWAPPED   makes the weights the MMA's 64-row operand, so that TILE_M can be any multiple of 16.
// PINGPONG  gives each warpgroup whole tiles in turn, so one's epilogue hides behind the other's
//           MMAs. Otherwise they divide a tile's rows, and a tile's stores are spread over the
//           first steps of the next.
//
// Needs rows of x and w that start on 16 bytes.
#if SWAPPED
#define WGMMA_COLUMNS TILE_M
#else
#define WGMMA_COLUMNS TILE_N
#endif

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/hopper_schedule.cuh"
#include "gemm/strips.cuh"

constexpr int kMaxStages = 16, kGroupThreads = 128;
constexpr int kColumns = WGMMA_COLUMNS;
constexpr int kGroupsPerTile = PINGPONG ? 1 : GROUPS;
constexpr int kWarpsPerTile = 4 * kGroupsPerTile;
constexpr int kGroupRows = (SWAPPED ? TILE_N : TILE_M) / kGroupsPerTile;
constexpr int kStrips = kGroupRows / 64;
constexpr int kSums = kStrips * kColumns / 2;  // Registers of one thread.
static_assert(kGroupRows % 64 == 0 && kSums <= 192 && (!PINGPONG || GROUPS == 2));

// Finished outputs wait in registers beside the next tile's sums, if both fit.
constexpr bool kDefersStores = !PINGPONG && kOutIsHalf && kSums > 48 && kSums <= 128;
// Registers can be traded only between whole warpgroups. Without that, three more warps do,
// and a second block fits on the SM.
constexpr bool kTradesRegisters = GROUPS == 2 && kSums > 48;
constexpr int kThreads =
    GROUPS * kGroupThreads + (kTradesRegisters ? kGroupThreads : 3 * kWarpSize);
constexpr int kBlocksPerSm = GROUPS * kSums > 64 ? 1 : 2;

constexpr int kTurnBarrier = 1;  // And the next number: one for each warpgroup.

struct Arguments {
  TensorMap x_map, w_map;
  Gemm gemm;
  Schedule schedule;
};

struct Shared {
  Stage stages[kMaxStages];
  // A block's tiles take turns in these.
  Stage terms_stages[2];
  Terms<TILE_M, TILE_N> terms[2];
};
static_assert(sizeof(Shared) - sizeof(Shared::terms) <= 512, "see _ring_bytes in hopper.py");

// A stage is TILE_K / kBoxK layers, each x_rows of x and then TILE_N rows of w. Where
// x_rows < TILE_M, the MMA reads on into whatever follows; those rows of the sums are never stored.
extern __shared__ __align__(1024) uint8_t ring[];

// Streams one operand into the ring. Weights that are constant need not wait for the last kernel.
template <bool kWeights>
__device__ inline void produce(const Arguments& args, const Seat& seat, Shared& shared) {
  const Schedule& schedule = args.schedule;
  const TensorMap& map = kWeights ? args.w_map : args.x_map;
  const int rows = kWeights ? TILE_N : schedule.x_rows;
  const int slice = kWeights ? seat.at_m * (rows >> schedule.log_cluster_m)
                             : seat.at_n * (rows >> schedule.log_cluster_n);
  const uint16_t blocks =
      kWeights ? seat.blocks_sharing_w(schedule) : seat.blocks_sharing_x(schedule);
  const int first_k = seat.at_k * schedule.steps * TILE_K;
  int2 corner = seat.corner(schedule, seat.first_patch);
  Cursor cursor(schedule, shared.stages,
                shared_address(ring) + ((kWeights ? schedule.x_rows : 0) + slice) * kBoxK);
  if (!kWeights || !args.gemm.constant_weights)
    wait_for_previous_kernel(args.gemm.constant_weights);

  const int patches = schedule.patches_m * schedule.patches_n;
  for (int patch = seat.first_patch; patch < patches;) {
    const int row = (kWeights ? corner.y : corner.x) + slice;
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step, cursor.advance(schedule)) {
      cursor.stage->empty.wait(cursor.parity ^ 1);
      cursor.stage->full.arrive_expecting(rows * TILE_K);
#pragma unroll
      for (int layer = 0; layer < TILE_K / kBoxK; ++layer) {
        load_box(cursor.address + layer * schedule.layer_bytes(), map, row,
                 first_k + step * TILE_K + layer * kBoxK, cursor.stage->full, blocks);
      }
    }
    patch += schedule.clusters;
    if (patch < patches) corner = seat.corner(schedule, patch);
  }

  // Peers arrive on this block's barriers, so it must outlive their last release.
  if (kWeights && seat.peers > 1) {
#pragma unroll 1
    for (int i = 0; i < schedule.stages; ++i, cursor.advance(schedule)) {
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
    const int2 tile = seat.corner(schedule, patch);
    const TermsLoader<TILE_M, TILE_N, kWarpSize> loader(args.gemm, tile.x, tile.y, lane);
    shared.terms_stages[turn & 1].empty.wait(~turn >> 1 & 1);
    loader.publish(shared.terms[turn & 1], lane);
    shared.terms_stages[turn & 1].full.arrive();
  }
}

// Adds up a tile's splits of K through the cluster's shared memory, so no scratch memory is
// needed. Each warp's strips go to one of the blocks; returns whether that is this one.
// A cluster that splits K does a single patch, so the ring is free to receive them.
__device__ inline bool reduce_splits(int (&sums)[kStrips][kColumns / 2], const Schedule& schedule,
                                     const Seat& seat, int warp, int lane) {
  const int splits = 1 << schedule.log_split_k;
  const int warps_per_owner = kWarpsPerTile >> schedule.log_split_k;
  const int owner = (warp << schedule.log_split_k) / kWarpsPerTile;
  const auto inbox = [&](int sender) {
    const int slot = sender * warps_per_owner + (warp & warps_per_owner - 1);
    return reinterpret_cast<int4*>(ring) + slot * (kSums / 4) * kWarpSize + lane;
  };
  int* const flat = &sums[0][0];

  meet_cluster();  // Every block has finished with its ring.
  if (owner != seat.at_k) {
    const int rank = seat.rank() + (owner - seat.at_k) * seat.peers;
    const uint32_t to = address_in_block(shared_address(inbox(seat.at_k)), rank);
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) store_in_cluster(to + i * kWarpSize * 16, flat + 4 * i);
  }
  sync_cluster();
  if (owner != seat.at_k) return false;
#pragma unroll 1
  for (int other = 1; other < splits; ++other) {
    const int4* const from = inbox(seat.at_k ^ other);
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const int4 part = from[i * kWarpSize];
      flat[4 * i] += part.x;
      flat[4 * i + 1] += part.y;
      flat[4 * i + 2] += part.z;
      flat[4 * i + 3] += part.w;
    }
  }
  return true;
}

__device__ inline void consume(const Arguments& args, const Seat& seat, Shared& shared, int warp) {
  const Gemm& gemm = args.gemm;
  const Schedule& schedule = args.schedule;
  const int group = GROUPS == 1 ? 0 : warp / 4, lane = threadIdx.x % kWarpSize;
  const int patches = schedule.patches_m * schedule.patches_n;

  // Where this warp's rows of the MMA lie in the tile, in tokens and channels.
  const int group_row = PINGPONG ? 0 : group * kGroupRows;
  const auto strip_offset = [&](int strip) {
    const int row = group_row + 64 * strip + 16 * (warp % 4);
    return SWAPPED ? int2{0, row} : int2{row, 0};
  };
  const uint32_t row_operand = ((SWAPPED ? schedule.x_rows : 0) + group_row) * kBoxK;
  const uint32_t column_operand = (SWAPPED ? 0 : schedule.x_rows) * kBoxK;

  // The first MMA ignores these zeros. Without them, NVRTC up to 12.8 serialises the MMAs.
  int sums[kStrips][kColumns / 2] = {};
  Cursor cursor(schedule, shared.stages, shared_address(ring));
  Stage* previous_stage = cursor.stage;
  const auto release_previous_stage = [&] {
    if (lane < seat.peers) previous_stage->empty.arrive_in_block(seat.first_peer + lane);
  };
  // Starts a step's MMAs, and frees the stage of the step before once that one's are done.
  const auto multiply = [&](int step) {
    cursor.stage->full.wait(cursor.parity);
    begin_wgmmas();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 32) {
      const uint32_t layer = cursor.address + k / kBoxK * schedule.layer_bytes();
      const uint64_t rows = operand_descriptor(layer + row_operand) + k % kBoxK / 16;
      const uint64_t columns = operand_descriptor(layer + column_operand) + k % kBoxK / 16;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        wgmma(sums[strip], rows + 64 * strip * kBoxK / 16, columns, step || k);
      }
    }
    commit_wgmmas();
    wait_for_wgmmas<1>();
    if (step) release_previous_stage();
    previous_stage = cursor.stage;
    cursor.advance(schedule);
  };

  using Output = Strip<kColumns, SWAPPED>;
  Output outputs[kStrips];
  int2 output_corner = {};
  bool stores_are_due = false;
  constexpr int kTurns = PINGPONG ? 2 : 1;
  wait_for_previous_kernel(gemm.constant_weights);
  for (int turn = PINGPONG ? group : 0;; turn += kTurns) {
    const int patch = seat.first_patch + turn * schedule.clusters;
    if (patch >= patches) break;
    const int2 corner = seat.corner(schedule, patch);
    const bool is_last = patch + schedule.clusters >= patches;
    if (PINGPONG && turn) {
      cursor.skip_tile(schedule);
      sync_threads(kTurnBarrier + group, 2 * kGroupThreads);
    }

    int step = 0;
    if (kDefersStores && stores_are_due) {
#pragma unroll
      for (int chunk = 0; chunk < kStrips * Output::kChunks; ++chunk) {
        if (step < schedule.steps) multiply(step++);
        const int strip = chunk / Output::kChunks;
        outputs[strip].store(chunk % Output::kChunks, gemm, output_corner + strip_offset(strip),
                             lane);
      }
    }
#pragma unroll 1
    for (; step < schedule.steps; ++step) multiply(step);
    if (PINGPONG && !is_last) signal_threads(kTurnBarrier + 1 - group, 2 * kGroupThreads);

    shared.terms_stages[turn & 1].full.wait(turn >> 1 & 1);
    wait_for_wgmmas<0>();
    release_previous_stage();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) pin_sums(sums[strip]);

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
  // A warp can set up only one barrier at a time, and is quick about it only at constant addresses.
  if (warp < 3 && elect_one_lane()) {
    if (warp == 0) {
#pragma unroll
      for (Stage& stage : shared.stages) stage.full.init(2);
    } else if (warp == 1) {
#pragma unroll
      for (Stage& stage : shared.stages) stage.empty.init(kWarpsPerTile * seat.peers);
    } else {
      for (Stage& stage : shared.terms_stages) {
        stage.full.init(kWarpSize);
        stage.empty.init(kWarpsPerTile * kWarpSize);
      }
    }
    Barrier::publish_inits();
  }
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
