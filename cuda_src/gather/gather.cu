// Gather, GEMM and scatter in one kernel, for sm_80 and later.
//
// A block owns TILE_M rows and TILE_N channels of y. It takes one step for each group that any of
// its rows uses, gathering that group's rows of x straight into shared memory, and writes its
// sums once. So there are no atomics, and every run adds in the same order.
//
// ROUTED takes the tiles from a sorted routing, and not from a rulebook's schedule. Rows of x start
// and end on X_WIDTH bytes, those of w on W_WIDTH.
#include "gather/direct.cuh"
#include "gather/multiply.cuh"
#include "gather/routing.cuh"
#include "gather/schedule.cuh"
#include "gemm/gemm.cuh"

constexpr int kThreads = WARPS_M * WARPS_N * kWarpSize, kTileChannels = TILE_N / kRowsPerChannel;
constexpr int kStageBytes = TILE_M * kXPitch + kWRows * kWPitch;
constexpr int kXPieces = TILE_K / 16, kXRounds = ceil_div(TILE_M * kXPieces, kThreads);
constexpr int kWPieces = kWRowBytes / 16, kWRounds = ceil_div(kWRows * kWPieces, kThreads);
// Every block of a convolution reads the same few weights.
constexpr bool kSharesWeights = !kIsInt8;

struct Arguments {
  Gemm gemm;  // Of the first group, with a token for each row of y.
  Schedule schedule;
  Sorted sorted;
  int64_t w_group_stride;
  int slots_per_row;
};

// A block's lists, as in a Schedule, but with only `count` places in use.
struct Tile {
  const int *groups, *out_rows, *in_rows;  // Divided by slots_per_row, in_rows are rows of x.
  int steps, count;

  __device__ static Tile of(const Schedule& schedule, int64_t tile) {
    const int64_t first = schedule.first_steps[tile];
    return {schedule.step_groups + first, schedule.out_rows + tile * TILE_M,
            schedule.in_rows + first * TILE_M, int(schedule.first_steps[tile + 1] - first), TILE_M};
  }

  // There are blocks for the most tiles that any routing needs, so `count` may not be positive.
  __device__ static Tile of(const Sorted& sorted, int tile) {
    const bool has_expert = tile < sorted.without_expert().first_tile;
    const Group& group = has_expert ? sorted.group_of_tile(tile) : sorted.without_expert();
    const int first = (tile - group.first_tile) * TILE_M;
    const int* const slots = sorted.slots + group.first + first;
    return {&group.index, slots, slots, has_expert, min(TILE_M, group.count - first)};
  }
};

// Copies the first `bytes` of 16, and zeros for the rest. An empty piece is stored directly: a
// copy of no bytes still queues for its address, and half of all rows may be empty.
template <int kWidth, bool kKeepInL1>
__device__ inline void copy_piece(uint8_t* to, const int8_t* from, int bytes) {
  if (bytes <= 0) {
    *reinterpret_cast<uint4*>(to) = {};
    return;
  }
#pragma unroll
  for (int at = 0; at < 16; at += kWidth) {
    const bool is_wanted = at < bytes;
    if constexpr (kWidth >= 4) {
      copy_async<kWidth, kKeepInL1>(shared_address(to + at), is_wanted ? from + at : from,
                                    is_wanted ? kWidth : 0);
    } else if constexpr (kWidth == 2) {
      *reinterpret_cast<uint16_t*>(to + at) =
          is_wanted ? *reinterpret_cast<const uint16_t*>(from + at) : 0;
    } else {
      to[at] = is_wanted ? from[at] : 0;
    }
  }
}

// Fills one stage after another. A step's indices are loaded during the step before it.
struct Fetcher {
  const Arguments& args;
  const Tile& tile;
  const int channel;
  int step = 0, first_input = 0;
  int next_group, next_rows[kXRounds];
  const int8_t *w, *x_rows[kXRounds];

  __device__ Fetcher(const Arguments& args, const Tile& tile, int channel)
      : args(args), tile(tile), channel(channel) {
    load_indices(step);
  }

  __device__ void load_indices(int64_t of_step) {
    if (of_step >= tile.steps) return;
    next_group = tile.groups[of_step];
#pragma unroll
    for (int round = 0; round < kXRounds; ++round) {
      const int row = (round * kThreads + threadIdx.x) / kXPieces;
      next_rows[round] = row < tile.count ? tile.in_rows[of_step * TILE_M + row] : -1;
    }
  }

  __device__ void begin_step() {
    const Gemm& gemm = args.gemm;
    w = gemm.w + (next_group * args.w_group_stride + (kIsInt8 ? 0 : channel)) * kItemBytes;
#pragma unroll
    for (int round = 0; round < kXRounds; ++round) {
      int row = next_rows[round];
      if (args.slots_per_row > 1) row = uint32_t(row) / uint32_t(args.slots_per_row);
      x_rows[round] = next_rows[round] < 0 ? nullptr : gemm.x + row * gemm.x_stride * kItemBytes;
    }
    load_indices(step + 1);
  }

  __device__ void fetch(uint8_t* stage) {
    if (step >= tile.steps) return;
    if (first_input == 0) begin_step();
    const Gemm& gemm = args.gemm;
    const int inputs = min(kInputs, gemm.k - first_input), channels = min(TILE_N, gemm.n - channel);
#pragma unroll
    for (int round = 0; round < kXRounds; ++round) {
      const uint32_t piece = round * kThreads + threadIdx.x;
      if (TILE_M * kXPieces % kThreads && piece >= TILE_M * kXPieces) break;
      const int at = piece % kXPieces * 16;
      copy_piece<X_WIDTH, false>(stage + piece / kXPieces * kXPitch + at,
                                 x_rows[round] + int64_t{first_input} * kItemBytes + at,
                                 x_rows[round] ? inputs * kItemBytes - at : 0);
    }
    const int8_t* const corner = w + first_input * (kIsInt8 ? 1 : gemm.w_stride * kItemBytes);
    const int row_bytes = kIsInt8 ? inputs : channels * kItemBytes;
#pragma unroll
    for (int round = 0; round < kWRounds; ++round) {
      const uint32_t piece = round * kThreads + threadIdx.x;
      if (kWRows * kWPieces % kThreads && piece >= kWRows * kWPieces) break;
      const int row = piece / kWPieces, at = piece % kWPieces * 16;
      const int from_row = kIsInt8 ? weight_row<kWarpN>(gemm, channel, row) : row;
      copy_piece<W_WIDTH, kSharesWeights>(stage + TILE_M * kXPitch + row * kWPitch + at,
                                          corner + from_row * gemm.w_stride * kItemBytes + at,
                                          kIsInt8 || row < inputs ? row_bytes - at : 0);
    }
    first_input += kInputs;
    if (first_input >= gemm.k) first_input = 0, ++step;
  }
};

// Two adjacent channels of a row of y.
template <class Value>
__device__ inline void store_pair(const Gemm& gemm, int row, int channel, Value first,
                                  Value second) {
  if (row < 0 || channel >= gemm.n) return;
  const int64_t at = row * gemm.out_stride + channel;
  if constexpr (kOutIsHalf) {
    uint16_t* const to = static_cast<uint16_t*>(gemm.out) + at;
    const uint32_t word = pack_halves<kOutDtype>(first, second);
    if (WHOLE_VECTORS) *reinterpret_cast<uint32_t*>(to) = word;
    if (!WHOLE_VECTORS) to[0] = word;
    if (!WHOLE_VECTORS && channel + 1 < gemm.n) to[1] = word >> 16;
  } else {
    struct alignas(2 * sizeof(Value)) Pair {
      Value first, second;
    };
    Value* const to = static_cast<Value*>(gemm.out) + at;
    if (WHOLE_VECTORS) *reinterpret_cast<Pair*>(to) = {first, second};
    if (!WHOLE_VECTORS) to[0] = first;
    if (!WHOLE_VECTORS && channel + 1 < gemm.n) to[1] = second;
  }
}

// int8 tiles have one step, whose group's terms apply. One without a step must stay zero. So it
// takes the terms past the end, which change nothing. A template, as floats have no such terms.
template <class Sum>
__device__ inline void finish(const Arguments& args, const Sums<Sum>& sums, const Tile& tile,
                              int first_row, int first_channel, int lane) {
  constexpr int kChannels = kWarpN / kRowsPerChannel;
  const Gemm& gemm = args.gemm;
  int rows[2 * kStrips];
  TokenTerms tokens[2 * kStrips];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int place = first_row + 8 * i + lane / 4;
    rows[i] = place < tile.count ? tile.out_rows[place] : -1;
    const int token = tile.steps ? max(0, rows[i]) / args.slots_per_row : gemm.m;
    if constexpr (kIsInt8) tokens[i] = load_token_terms(gemm, token);
  }
#pragma unroll
  for (int j = 0; j < kChannels / 8; ++j) {
    const int channel = first_channel + column(j, lane % 4);
    ChannelTerms channels[2];
#pragma unroll
    for (int e = 0; e < (kIsInt8 ? 2 : 0); ++e) {
      channels[e] = load_channel_terms(gemm, tile.steps ? channel + e : gemm.n, tile.groups[0]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const auto value = [&](int e) {
        const auto sum = [&](int row) {
          return sums[i / 2][4 * j + i % 2 * 2 + e + row * kChannels / 2];
        };
        if constexpr (kIsInt8)
          return dequantize(sum, tokens[i], channels[e]);
        else
          return sum(0);
      };
      store_pair(gemm, rows[i], channel, value(0), value(1));
    }
  }
}

// A row that does not use a step's group is zeros in that step. That adds nothing to it, unless a
// weight is NaN or infinite, as 0 times that is NaN. Masking such rows would cost time in every
// step, so a warp checks afterwards. Such a weight leaves no row finite in its channel, so it is
// enough to look at one row of each lane.
template <class Sum>
__device__ inline bool are_finite(const Sums<Sum>& sums) {
  Sum zero_or_nan = 0;
#pragma unroll
  for (int j = 0; j < kWarpN / 8; ++j) {
    zero_or_nan += sums[0][4 * j] * 0;
    zero_or_nan += sums[0][4 * j + 1] * 0;
  }
  return __all_sync(kAllLanes, zero_or_nan == 0);
}

// Computes a warp's part of a rulebook's tile again, leaving each row out of the steps that it does
// not use, and stores it.
template <class Sum>
__device__ inline void redo(const Arguments& args, const Tile& tile, int first_row,
                            int first_channel, int lane) {
  const Gemm& gemm = args.gemm;
#pragma unroll 1
  for (int piece = 0; piece < kStrips * kWarpN / 8; ++piece) {
    const int place = first_row + piece % kStrips * 16 + lane / 4;
    const int channel = first_channel + piece / kStrips * 8;
    Sum sums[4] = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const int* const in_rows = tile.in_rows + int64_t{step} * TILE_M + place;
      const int8_t* const w = gemm.w + tile.groups[step] * args.w_group_stride * kItemBytes;
      add_directly(sums, gemm, {in_rows[0], in_rows[8]}, w, channel, lane);
    }
    store_pair(gemm, tile.out_rows[place], channel + lane % 4 * 2, sums[0], sums[1]);
    store_pair(gemm, tile.out_rows[place + 8], channel + lane % 4 * 2, sums[2], sums[3]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) uint8_t ring[];
  const int tiles_n = ceil_div(args.gemm.n, kTileChannels);
  const int index = blockIdx.x / tiles_n, channel = blockIdx.x % tiles_n * kTileChannels;
  if (ROUTED) wait_for_previous_kernel(/*admit_next=*/true);
  const Tile tile = ROUTED ? Tile::of(args.sorted, index) : Tile::of(args.schedule, index);
  if (tile.count <= 0) return;

  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_row = warp / WARPS_N * kWarpM, warp_channel = warp % WARPS_N * kWarpN;
  const auto stage = [&](int turn) { return ring + uint32_t(turn) % STAGES * kStageBytes; };
  const int turns = tile.steps * ceil_div(args.gemm.k, kInputs);

  Fetcher fetcher(args, tile, channel);
  Sums<Sum> sums = {};
#pragma unroll 1
  for (int turn = 1 - STAGES; turn < turns; ++turn) {
    if (turn >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // This turn's stage is full, and the last turn's is free to refill.
    }
    if (turns) fetcher.fetch(stage(turn + STAGES - 1));
    commit_copies();
    if (turn < 0) continue;
    const uint8_t* const w = stage(turn) + TILE_M * kXPitch;
    multiply(sums, stage(turn) + warp_row * kXPitch,
             w + warp_channel * (kIsInt8 ? kWPitch : kItemBytes), lane);
  }

  // All rows of a routed tile use its one group.
  if constexpr (!ROUTED && !kIsInt8) {
    if (!are_finite(sums)) return redo<Sum>(args, tile, warp_row, channel + warp_channel, lane);
  }
  finish(args, sums, tile, warp_row, channel + warp_channel / kRowsPerChannel, lane);
}
