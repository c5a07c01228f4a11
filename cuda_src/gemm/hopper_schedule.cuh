// Which block of the Hopper kernel does what. These parameters are read at run time, so that
// one compiled kernel serves every cluster shape, pipeline depth and raster order.
#pragma once

#include "common/tma.cuh"
#include "gemm/gemm.cuh"

// A cluster is cluster_m x cluster_n x split_k blocks, each a power of two. Blocks side by side
// in N need the same rows of x, so each loads a slice and multicasts it; likewise w along M.
// Blocks along split_k share a tile of y and divide K.
struct Schedule {
  int log_cluster_m, log_cluster_n, log_split_k;
  int clusters;              // How many were launched.
  int patches_m, patches_n;  // A patch is the tiles that a cluster does at one time.
  int band;                  // See raster_tile. If negative, M and N change places.
  int steps;                 // Stages' worth of K in each split.
  int stages;                // The length of the ring.
  int x_rows;                // Rows of x in a stage: fewer than TILE_M when M is.
  // No tile starts later. TMA is slow to fill in rows past an operand's end, so the last tiles
  // move back, and store some outputs a second time with the same bits.
  int last_token, last_channel;

  __device__ int layer_bytes() const { return (x_rows + TILE_N) * kBoxK; }
};

// A block's place in its cluster and in the list of patches.
struct Seat {
  int at_m, at_n, at_k;
  int first_patch;
  int first_peer, peers;  // The ranks that multicast to each other: those with the same at_k.

  __device__ explicit Seat(const Schedule& schedule) {
    const int log_peers = schedule.log_cluster_m + schedule.log_cluster_n;
    const int log_blocks = log_peers + schedule.log_split_k;
    const int rank = blockIdx.x & (1 << log_blocks) - 1;
    peers = 1 << log_peers;
    at_m = rank & (1 << schedule.log_cluster_m) - 1;
    at_n = (rank & peers - 1) >> schedule.log_cluster_m;
    at_k = rank >> log_peers;
    first_peer = at_k << log_peers;
    first_patch = blockIdx.x >> log_blocks;
  }

  __device__ int rank() const { return first_peer + (blockIdx.x & peers - 1); }

  // The first token and channel of this block's tile in a patch.
  __device__ int2 corner(const Schedule& schedule, int patch) const {
    const bool down_m = schedule.band > 0;
    int2 at = raster_tile(patch, down_m ? schedule.patches_m : schedule.patches_n,
                          down_m ? schedule.patches_n : schedule.patches_m, abs(schedule.band));
    if (!down_m) at = {at.y, at.x};
    return {min(((at.x << schedule.log_cluster_m) + at_m) * TILE_M, schedule.last_token),
            min(((at.y << schedule.log_cluster_n) + at_n) * TILE_N, schedule.last_channel)};
  }

  __device__ uint16_t blocks_sharing_x(const Schedule& schedule) const {
    uint32_t blocks = 0;
    for (int peer = at_m; peer < peers; peer += 1 << schedule.log_cluster_m) blocks |= 1 << peer;
    return blocks << first_peer;
  }

  __device__ uint16_t blocks_sharing_w(const Schedule& schedule) const {
    const uint32_t column = (1 << (1 << schedule.log_cluster_m)) - 1;
    return column << (first_peer + (at_n << schedule.log_cluster_m));
  }
};

// The barriers around a buffer that producers fill and consumers drain.
struct Stage {
  Barrier full, empty;
};

// A position in the ring. The addresses are carried along, as working them out from an index
// would cost more than a small tile's MMAs.
struct Cursor {
  Stage* stage;
  uint32_t address;
  int left;             // Stages until the lap ends.
  uint32_t parity = 0;  // Flips on each lap.

  __device__ Cursor(const Schedule& schedule, Stage* first_stage, uint32_t first_address)
      : stage(first_stage), address(first_address), left(schedule.stages) {}

  __device__ void advance(const Schedule& schedule) {
    const bool laps = left == 1;
    parity ^= laps;
    move(schedule, laps ? 1 - schedule.stages : 1);
  }

  __device__ void skip_tile(const Schedule& schedule) {
    const uint32_t at = schedule.stages - left, to = at + schedule.steps;
    parity ^= to / schedule.stages & 1;
    move(schedule, to % schedule.stages - at);
  }

  __device__ void move(const Schedule& schedule, int stages) {
    stage += stages;
    address += stages * schedule.layer_bytes() * (TILE_K / kBoxK);
    left -= stages;
  }
};
