// Which block of the Hopper kernel does what. These parameters are read at run time, so that
// one compiled kernel serves every cluster shape, pipeline depth and raster order.
#pragma once

#include "gemm/ring.cuh"

// A cluster is cluster_m x cluster_n x split_k blocks, each a power of two. Blocks side by side
// in N need the same rows of x, so each loads a slice and multicasts it; likewise w along M.
// Blocks along split_k share a tile of y and divide K.
struct Schedule {
  int log_cluster_m, log_cluster_n, log_split_k;
  int clusters;              // How many were launched.
  int patches_m, patches_n;  // A patch is the tiles that a cluster does at one time.
  int band;                  // See raster_tile. If negative, M and N change places.
  Ring ring;
  // No tile starts later. TMA is slow to fill in rows past an operand's end, so the last tiles
  // move back, and store some outputs a second time with the same bits.
  int last_token, last_channel;
  int window;        // The most stages of w that may be on their way, or 0 for the whole ring.
  int reads_w_once;  // All tiles that need a part of w run at the same time.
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
            min(((at.y << schedule.log_cluster_n) + at_n) * kTileChannels, schedule.last_channel)};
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
