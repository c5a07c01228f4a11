// int8 experts for a few tokens, on sm_80 and later. gemm/decode.cuh has the design.
//
// It needs no sorted routing. There is a block for each slot and each TILE_N rows of w. Of an
// expert's slots, every TILE_M-th one's block does it and those up to the next; the others leave.
#include "gather/routing.cuh"
#include "gemm/decode.cuh"

struct Arguments {
  Gemm gemm;  // Of the first group, with a token for each slot.
  Choices choices;
  int64_t w_group_stride;
  int slots_per_row;
};

struct ListedTokens {
  const int *slots, *rows;
  int count;

  __device__ int in_row(int token) const { return rows[token]; }
  __device__ int out_row(int token) const { return slots[token]; }
};

// Lists the slots that the block of `own` does, and returns their count. One warp calls this.
__device__ inline int list_slots(const Choices& choices, int own, int group, int* slots) {
  const int lane = threadIdx.x % kWarpSize;
  int earlier = 0, count = 0;
#pragma unroll 1
  for (int slot = lane; slot - lane < choices.slots; slot += kWarpSize) {
    const bool matches =
        choices.group_of(min(slot, choices.slots - 1)) == group && slot < choices.slots;
    const uint32_t later = __ballot_sync(kAllLanes, matches && slot >= own);
    const int place = count + __popc(later & (1u << lane) - 1);
    if (later >> lane & 1 && place < TILE_M) slots[place] = slot;
    earlier += __popc(__ballot_sync(kAllLanes, matches && slot < own));
    count += __popc(later);
  }
  return earlier % TILE_M ? 0 : min(count, TILE_M);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    decode_experts(const __grid_constant__ Arguments args) {
  __shared__ int slots[TILE_M], rows[TILE_M], count;
  const Gemm& gemm = args.gemm;
  const int tiles_n = ceil_div(gemm.n, kTileChannels), thread = threadIdx.x;
  const int own = blockIdx.x / tiles_n, channel = blockIdx.x % tiles_n * kTileChannels;
  wait_for_previous_kernel(/*admit_next=*/true);
  const int group = args.choices.group_of(own);
  if (thread < kWarpSize) {
    const int found = list_slots(args.choices, own, group, slots);
    __syncwarp();
    if (thread < TILE_M) rows[thread] = thread < found ? slots[thread] / args.slots_per_row : 0;
    if (thread == 0) count = found;
  }
  __syncthreads();

  if (group == args.choices.group_count) {
    if (thread < kTileChannels) store_one(gemm, own, channel + thread, 0);
  } else if (count) {
    const int8_t* const w = gemm.w + group * args.w_group_stride;
    decode_tile(gemm, w, group, channel, ListedTokens{slots, rows, count}, [] {});
  }
}
