// From a rulebook's pairs to its Schedule. lttune/kernels/grouped/rulebook.py runs these in their
// order.
#include "common/types.cuh"
#include "gather/schedule.cuh"

constexpr int kThreads = 1024, kTileRows = 64;

// The first pair with each kind of fault, as the count of pairs from it on; 0 if there is none.
struct Report {
  int bad_gather, bad_scatter, repeated, steps;
};

struct Rulebook {
  const void *gather, *scatter;
  const int *ends, *key_bits;  // For each group: where its pairs end, and its bit in a key.
  Report* report;
  uint32_t* keys;         // For each output row, the groups that it uses.
  const int64_t* order;   // The output rows, by ascending keys.
  int* places;            // Where each output row is in the list of tiles.
  uint32_t* tile_groups;  // For each tile, a bit for each group.
  Schedule schedule;
  int pairs, groups, in_count, out_count, index_bytes, key_words;

  __device__ int tiles() const { return ceil_div(out_count, kTileRows); }
  __device__ int words() const { return ceil_div(groups, 32); }

  // -1 if it is not below `count`.
  __device__ int row(const void* list, int pair, int count) const {
    const int64_t found = index_at(list, index_bytes, pair);
    return 0 <= found && found < count ? found : -1;
  }

  __device__ int group_of(int pair) const {
    int low = 0, high = groups - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (pair < ends[middle])
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }
};

__device__ inline int own_index() { return blockIdx.x * kThreads + threadIdx.x; }

// A thread for each pair.
extern "C" __global__ void __launch_bounds__(kThreads) make_keys(const Rulebook book) {
  const int pair = own_index();
  if (pair >= book.pairs) return;
  const int64_t out_row = book.row(book.scatter, pair, book.out_count);
  if (book.row(book.gather, pair, book.in_count) < 0)
    atomicMax(&book.report->bad_gather, book.pairs - pair);
  if (out_row < 0) {
    atomicMax(&book.report->bad_scatter, book.pairs - pair);
  } else {
    const int bit = book.key_bits[book.group_of(pair)];
    atomicOr(book.keys + out_row * book.key_words + bit / 32, 1u << bit % 32);
  }
}

// A thread for each place of each tile. The largest keys, with the most steps, run first.
extern "C" __global__ void __launch_bounds__(kThreads) place_rows(const Rulebook book) {
  const int place = own_index();
  if (place >= book.tiles() * kTileRows) return;
  const int row = place < book.out_count ? book.order[book.out_count - 1 - place] : -1;
  book.schedule.out_rows[place] = row;
  if (row >= 0) book.places[row] = place;
}

// A thread for each pair.
extern "C" __global__ void __launch_bounds__(kThreads) mark_tiles(const Rulebook book) {
  const int pair = own_index();
  const int out_row = pair < book.pairs ? book.row(book.scatter, pair, book.out_count) : -1;
  if (out_row < 0) return;
  const int64_t tile = book.places[out_row] / kTileRows;
  const int group = book.group_of(pair);
  uint32_t* const word = book.tile_groups + tile * book.words() + group / 32;
  if (!(*word >> group % 32 & 1)) atomicOr(word, 1u << group % 32);
}

// How many steps a tile takes for the groups below `end`.
__device__ inline int steps_before(const Rulebook& book, int64_t tile, int end) {
  const uint32_t* const words = book.tile_groups + tile * book.words();
  int steps = 0;
  for (int first = 0; first < end; first += 32) {
    steps += __popc(words[first / 32] << 32 - min(32, end - first));
  }
  return steps;
}

// One block, whose threads each take a run of tiles.
extern "C" __global__ void __launch_bounds__(kThreads) count_steps(const Rulebook book) {
  __shared__ int of_warps[kThreads / kWarpSize];
  const int run = ceil_div(book.tiles(), kThreads), warp = threadIdx.x / kWarpSize;
  const int first = threadIdx.x * run, end = min(first + run, book.tiles());
  int own = 0;
  for (int tile = first; tile < end; ++tile) own += steps_before(book, tile, book.groups);
  int step = warp_running_sum(own);
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warps[warp] = step;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) step += of_warps[earlier];
  if (threadIdx.x == kThreads - 1)
    book.report->steps = book.schedule.first_steps[book.tiles()] = step;
  step -= own;
  for (int tile = first; tile < end; ++tile) {
    book.schedule.first_steps[tile] = step;
    step += steps_before(book, tile, book.groups);
  }
}

// A thread for each pair, all of which are in range. in_rows starts as -1.
extern "C" __global__ void __launch_bounds__(kThreads) fill_steps(const Rulebook book) {
  const int pair = own_index();
  if (pair >= book.pairs) return;
  const int place = book.places[book.row(book.scatter, pair, book.out_count)];
  const int tile = place / kTileRows, group = book.group_of(pair);
  const int64_t step = book.schedule.first_steps[tile] + steps_before(book, tile, group);
  book.schedule.step_groups[step] = group;
  int* const to = book.schedule.in_rows + step * kTileRows + place % kTileRows;
  if (atomicExch(to, book.row(book.gather, pair, book.in_count)) >= 0) {
    atomicMax(&book.report->repeated, book.pairs - pair);
  }
}
