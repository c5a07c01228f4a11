// What the Hopper kernels share: a ring of stages in shared memory, which producers fill with
// TILE_K bytes of K at a step, and the GROUPS warpgroups that multiply them.
//
// SWAPPED   makes the weights the MMA's 64-row operand, so that TILE_M can be any multiple of 16.
// PINGPONG  gives each warpgroup whole tiles in turn, so one's epilogue hides behind the other's
//           MMAs. Otherwise they divide a tile's rows.
#pragma once

#if SWAPPED
#define WGMMA_COLUMNS TILE_M
#else
#define WGMMA_COLUMNS TILE_N
#endif

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/strips.cuh"

constexpr int kMaxStages = 16, kGroupThreads = 128;
constexpr int kTileChannels = TILE_N / kRowsPerChannel, kColumns = WGMMA_COLUMNS;
constexpr int kGroupsPerTile = PINGPONG ? 1 : GROUPS;
constexpr int kWarpsPerTile = 4 * kGroupsPerTile;
constexpr int kGroupRows = (SWAPPED ? TILE_N : TILE_M) / kGroupsPerTile;
constexpr int kStrips = kGroupRows / 64;
constexpr int kLayers = TILE_K / kBoxK;
// Of one thread. fp8 also needs room for a strip's partial sums of each layer.
constexpr int kSums = kStrips * kColumns / 2;
constexpr int kSumRegisters = kSums + (kIsInt8 ? 0 : kLayers * kColumns / 2);
static_assert(kGroupRows % 64 == 0 && kSumRegisters <= 192 && (!PINGPONG || GROUPS == 2) &&
              kLayers <= 2);

constexpr int kTurnBarrier = 1;  // And the next number: one for each warpgroup.

// A stage is kLayers layers, each x_rows of x and then TILE_N rows of w. Where
// x_rows < TILE_M, the MMA reads on into whatever follows; those rows of the sums are never stored.
extern __shared__ __align__(1024) uint8_t ring_memory[];

struct Ring {
  int steps;   // Stages' worth of K in a tile.
  int stages;  // The length of the ring.
  int x_rows;  // Rows of x in a stage: fewer than TILE_M when M is.

  __device__ int layer_bytes() const { return (x_rows + TILE_N) * kBoxK; }
};

// The barriers around a buffer that producers fill and consumers drain.
struct Stage {
  Barrier full, empty;
  Barrier has_w;  // Counts the weights in the place of `full`, for a producer that waits for them.
};

struct Shared {
  Stage stages[kMaxStages];
  // A block's tiles take turns in these.
  Stage terms_stages[2];
  Terms<TILE_M, kTileChannels> terms[2];

  // A warp can set up only one barrier at a time, and is quick about it only at constant addresses.
  __device__ void init(int warp, int producers, int peers, int terms_producers) {
    if (warp >= 4 || !elect_one_lane()) return;
    if (warp == 0) {
#pragma unroll
      for (Stage& stage : stages) stage.full.init(producers);
    } else if (warp == 1) {
#pragma unroll
      for (Stage& stage : stages) stage.empty.init(kWarpsPerTile * peers);
    } else if (warp == 2) {
#pragma unroll
      for (Stage& stage : stages) stage.has_w.init(1);
    } else {
      for (Stage& stage : terms_stages) {
        stage.full.init(terms_producers);
        stage.empty.init(kWarpsPerTile * kWarpSize);
      }
    }
    Barrier::publish_inits();
  }
};
static_assert(sizeof(Shared) - sizeof(Shared::terms) <= 512, "see lttune/kernels/ring.py");

// A position in the ring. The addresses are carried along, as working them out from an index
// would cost more than a small tile's MMAs.
struct Cursor {
  Stage* stage;
  uint32_t address;
  int left;             // Stages until the lap ends.
  uint32_t parity = 0;  // Flips on each lap.

  __device__ Cursor(const Ring& ring, Shared& shared, int row = 0)
      : stage(shared.stages),
        address(shared_address(ring_memory) + row * kBoxK),
        left(ring.stages) {}

  __device__ void advance(const Ring& ring) {
    const bool laps = left == 1;
    parity ^= laps;
    move(ring, laps ? 1 - ring.stages : 1);
  }

  __device__ void skip_tile(const Ring& ring) {
    const uint32_t at = ring.stages - left, to = at + ring.steps;
    parity ^= to / ring.stages & 1;
    move(ring, to % ring.stages - at);
  }

  __device__ void move(const Ring& ring, int stages) {
    stage += stages;
    address += stages * ring.layer_bytes() * kLayers;
    left -= stages;
  }
};

// A warpgroup's sums, and its way through the ring. The blocks `first_peer` to `first_peer + peers`
// of the cluster fill its stages.
struct Multiplier {
  // The first MMA ignores these zeros. Without them, NVRTC up to 12.8 serialises the MMAs.
  Sum sums[kStrips][kColumns / 2] = {};
  const Ring& ring;
  Cursor cursor;
  Stage* previous_stage;
  const int warp, first_peer, peers;

  __device__ Multiplier(const Ring& ring, Shared& shared, int warp, int first_peer = 0,
                        int peers = 1)
      : ring(ring),
        cursor(ring, shared),
        previous_stage(cursor.stage),
        warp(warp),
        first_peer(first_peer),
        peers(peers) {}

  __device__ int group() const { return GROUPS == 1 ? 0 : warp / 4; }
  __device__ int group_row() const { return PINGPONG ? 0 : group() * kGroupRows; }

  // Where this warp's rows of the MMA lie in the tile, in tokens and channels.
  __device__ int2 strip_offset(int strip) const {
    const int row = group_row() + 64 * strip + 16 * (warp % 4);
    return SWAPPED ? int2{0, row} : int2{row, 0};
  }

  // Before a block's `turn`-th tile, if that is this warpgroup's.
  __device__ void begin_tile(int turn) {
    if (PINGPONG && turn) {
      cursor.skip_tile(ring);
      sync_threads(kTurnBarrier + group(), 2 * kGroupThreads);
    }
    if constexpr (!kIsInt8) for_each_sum([](Sum& sum) { sum = 0; });
  }

  // Multiplies a step for the first kUsedStrips. `kWasCopied` says that cp.async has filled it.
  template <int kUsedStrips = kStrips, bool kWasCopied = false>
  __device__ void multiply(int step) {
    cursor.stage->full.wait(cursor.parity);
    if constexpr (kWasCopied) fence_for_wgmma();
    if constexpr (kIsInt8) {
      // The MMAs are only started. The stage before is free once its own are done.
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32) {
#pragma unroll
        for (int strip = 0; strip < kUsedStrips; ++strip)
          start_mma(sums[strip], strip, k, step || k);
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (step) release(previous_stage);
      previous_stage = cursor.stage;
    } else {
#pragma unroll
      for (int strip = 0; strip < kUsedStrips; ++strip) add_layers(strip);
      release(cursor.stage);
    }
    cursor.advance(ring);
  }

  // After a tile's last step, if another tile follows in this block.
  __device__ void pass_turn() {
    if (PINGPONG) signal_threads(kTurnBarrier + 1 - group(), 2 * kGroupThreads);
  }

  __device__ void wait_for_sums() {
    if constexpr (kIsInt8) {
      wait_for_wgmmas<0>();
      release(previous_stage);
      for_each_sum([](Sum& sum) { pin(sum); });
    }
  }

 private:
  template <class Visit>
  __device__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) visit(sums[i / (kColumns / 2)][i % (kColumns / 2)]);
  }

  __device__ void release(Stage* stage) const {
    const int lane = threadIdx.x % kWarpSize;
    if (lane < peers) stage->empty.arrive_in_block(first_peer + lane);
  }

  __device__ void start_mma(Sum (&to)[kColumns / 2], int strip, int k, bool accumulate) const {
    const uint32_t layer = cursor.address + k / kBoxK * ring.layer_bytes();
    const uint64_t rows =
        operand_descriptor(layer + ((SWAPPED ? ring.x_rows : 0) + group_row()) * kBoxK);
    const uint64_t columns = operand_descriptor(layer + (SWAPPED ? 0 : ring.x_rows) * kBoxK);
    wgmma(to, rows + (64 * strip * kBoxK + k % kBoxK) / 16, columns + k % kBoxK / 16, accumulate);
  }

  // The tensor cores cut an fp8 sum off at about 14 bits. So, as in cuBLASLt, that of each 128
  // inputs is added in float32. Meanwhile the other warpgroup has the tensor cores.
  __device__ void add_layers(int strip) {
#pragma unroll
    for (int layer = 0; layer < kLayers; ++layer) {
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < kBoxK; k += 32) start_mma(partial[layer], strip, layer * kBoxK + k, k);
      commit_wgmmas();
    }
#pragma unroll
    for (int layer = 0; layer < kLayers; ++layer) {
      layer + 1 < kLayers ? wait_for_wgmmas<1>() : wait_for_wgmmas<0>();
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        pin(partial[layer][i]);
        sums[strip][i] += partial[layer][i];
      }
    }
  }

  Sum partial[kLayers][kColumns / 2] = {};
};
