// From the experts that each token chose to the schedule of gather.cu, on the GPU alone.
//
// A slot is one choice of one token, and a row of the output. Each expert's slots fill whole
// tiles, and each tile is one step. Slots whose expert does not exist come last, in tiles without
// a step. The order within an expert varies from run to run, which changes no result.
//
// Every block counts all slots, which is quick, and then places those of its share of the experts.
#include "common/types.cuh"

constexpr int kThreads = 1024, kMaxGroups = 4096;

struct Routing {
  const void* experts;
  int *first_steps, *groups, *rows;
  int64_t token_stride, choice_stride;
  int slots, top_k, index_bytes;
  int group_count, tile_rows, tiles;
};

// `group_count` stands for any expert that does not exist.
__device__ inline int group_of(const Routing& args, int slot) {
  const int64_t at = slot / args.top_k * args.token_stride + slot % args.top_k * args.choice_stride;
  const int64_t expert = args.index_bytes == 4 ? static_cast<const int*>(args.experts)[at]
                                               : static_cast<const int64_t*>(args.experts)[at];
  return 0 <= expert && expert < args.group_count ? expert : args.group_count;
}

extern "C" __global__ void __launch_bounds__(kThreads) route(const Routing args) {
  __shared__ int counts[kMaxGroups + 1], first_tiles[kMaxGroups + 2];
  const int thread = threadIdx.x, lane = thread % kWarpSize, groups = args.group_count + 1;
  for (int group = thread; group < groups; group += kThreads) counts[group] = 0;
  __syncthreads();
#pragma unroll 4
  for (int slot = thread; slot < args.slots; slot += kThreads) {
    atomicAdd(&counts[group_of(args, slot)], 1);
  }
  __syncthreads();

  if (thread < kWarpSize) {
    int before = 0;
    for (int group = lane; group - lane < groups; group += kWarpSize) {
      int end = group < groups ? ceil_div(counts[group], args.tile_rows) : 0;
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, end, distance);
        if (lane >= distance) end += earlier;
      }
      if (group < groups) first_tiles[group + 1] = before + end;
      before += __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    if (lane == 0) first_tiles[0] = 0;
  }
  __syncthreads();

  for (int tile = blockIdx.x * kThreads + thread; tile <= args.tiles;
       tile += gridDim.x * kThreads) {
    args.first_steps[tile] = min(tile, first_tiles[args.group_count]);
    if (first_tiles[groups] <= tile && tile < args.tiles) args.rows[tile * args.tile_rows] = -1;
  }
  for (int group = thread / kWarpSize * gridDim.x + blockIdx.x; group < groups;
       group += kThreads / kWarpSize * gridDim.x) {
    const int first = first_tiles[group], end = first_tiles[group + 1];
    for (int tile = first + lane; tile < end; tile += kWarpSize) args.groups[tile] = group;
    const int first_empty = first * args.tile_rows + counts[group];
    for (int at = first_empty + lane; at < end * args.tile_rows; at += kWarpSize) {
      args.rows[at] = -1;
    }
  }
  __syncthreads();

#pragma unroll 4
  for (int slot = thread; slot < args.slots; slot += kThreads) {
    if (const int group = group_of(args, slot); group % gridDim.x == blockIdx.x) {
      args.rows[first_tiles[group] * args.tile_rows + atomicSub(&counts[group], 1) - 1] = slot;
    }
  }
}
