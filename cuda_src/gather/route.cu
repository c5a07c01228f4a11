// Sorts the slots by their experts, and lists their tiles, on the GPU alone.
//
// Every block counts all slots, which is quicker than a second launch, and then places its own
// share. The order within an expert varies from run to run, which changes no result.
#include "gather/routing.cuh"

constexpr int kThreads = 1024, kMaxGroups = 4096;
constexpr int kHeights = 10, kHeightStep = 16;  // As in lttune/kernels/grouped/route.py.

struct Routing {
  Choices choices;
  Group* lists;
  int* sorted;
  int list_length;
};

// Calls visit(group, sum of `size` over the groups before it). The whole warp must call this.
template <class Size, class Visit>
__device__ inline void scan(int groups, Size size, Visit visit) {
  const int lane = threadIdx.x % kWarpSize;
  int2 before = {};
#pragma unroll 1
  for (int group = lane; group - lane < groups; group += kWarpSize) {
    const int2 own = group < groups ? size(group) : int2{};
    const int2 end = {before.x + warp_running_sum(own.x), before.y + warp_running_sum(own.y)};
    if (group < groups) visit(group, int2{end.x - own.x, end.y - own.y});
    before = {__shfl_sync(kAllLanes, end.x, kWarpSize - 1),
              __shfl_sync(kAllLanes, end.y, kWarpSize - 1)};
  }
}

// Calls count(slot, group) for this thread's slots. Where there are many, several loads fly at
// once.
template <class Count>
__device__ inline void for_each_slot(const Choices& choices, Count count) {
  constexpr int kBatch = 8;
  int slot = threadIdx.x;
  for (; choices.is_dense() && slot + (kBatch - 1) * kThreads < choices.slots;
       slot += kBatch * kThreads) {
    int64_t experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) experts[i] = choices.expert_at(slot + i * kThreads);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) count(slot + i * kThreads, choices.group_for(experts[i]));
  }
#pragma unroll 1
  for (; slot < choices.slots; slot += kThreads) count(slot, choices.group_of(slot));
}

extern "C" __global__ void __launch_bounds__(kThreads) route(const __grid_constant__ Routing args) {
  // `cursors` first count the slots of earlier blocks, and `counts` the others.
  __shared__ int cursors[kMaxGroups + 1], counts[kMaxGroups + 1];
  const Choices& choices = args.choices;
  const int thread = threadIdx.x, warp = thread / kWarpSize, groups = choices.group_count + 1;
  const int share = ceil_div(choices.slots, gridDim.x),
            first = min(choices.slots, int(blockIdx.x) * share);
#pragma unroll 1
  for (int group = thread; group < groups; group += kThreads) cursors[group] = counts[group] = 0;
  wait_for_previous_kernel(/*admit_next=*/true);
  __syncthreads();

  for_each_slot(choices, [&](int slot, int group) {
    atomicAdd((slot < first ? cursors : counts) + group, 1);
  });
  __syncthreads();
#pragma unroll 1
  for (int group = thread; group < groups; group += kThreads) counts[group] += cursors[group];
  __syncthreads();

  if (warp < kHeights) {
    const int height = (warp + 1) * kHeightStep;
    Group* const list = args.lists + int64_t{warp} * args.list_length;
    const auto size = [&](int group) {
      return int2{counts[group], ceil_div(counts[group], height)};
    };
    scan(groups, size, [&](int index, int2 before) {
      const Group group = {index, before.x, counts[index], before.y};
      if (warp == 0) cursors[index] += group.first;
      if (index == choices.group_count) {
        if (blockIdx.x == 0) list[0] = group;
      } else {
#pragma unroll 1
        for (int i = blockIdx.x; i * height < group.count; i += gridDim.x)
          list[1 + group.first_tile + i] = group;
      }
    });
  }
  __syncthreads();

#pragma unroll 1
  for (int slot = first + thread; slot < min(first + share, choices.slots); slot += kThreads) {
    args.sorted[atomicAdd(cursors + choices.group_of(slot), 1)] = slot;
  }
}
