// Quantises activations. A block owns a token's row, and keeps it in registers between finding its
// range and rounding it. The arithmetic is in rotation.cuh and rounding.cuh.
//
// PER_TENSOR    gives all tokens one range, of which `find_ranges` has found the parts before.
// NORM          quantises the row's RMSNorm. The row times the norm's weight gives the values, and
//               only their scale is divided by the root mean square. So one reduction will do.
// NORM_ADDS_ONE multiplies by one more than the weight, as Gemma does.
// KEEPS_NORM    also stores the norm's floats.
// RESIDUAL      first adds a row to x's, and stores their sum.
// WHOLE_PIECES  says that rows of `values` start on 8 bytes, and have room to end on them.
// MAX_THREADS   sets how many registers a thread may have.
// LONG_ROWS     do not fit in a block's registers, and are read twice.
#include "common/term.cuh"
#include "operands/rounding.cuh"

constexpr int kMostHeld = 4;  // Pieces in a thread.
static_assert(NORM ? !STATIC && !PER_TENSOR : !RESIDUAL && !KEEPS_NORM);

struct Quantize {
  const char *x, *residual, *norm_weight;
  int8_t* values;
  float* scales;
  int* zero_points;
  char *sums, *normed;  // Without padding.
  Range* ranges;
  Term x_scale, x_zero_point;  // The static ones.
  int64_t x_stride, residual_stride, values_stride;
  int m, k, range_count, constant_weights, rows_ahead;
  float norm_eps;
};

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

struct Row {
  struct Raw {
    RawPiece x, residual, weight;

    __device__ float weighted(int i) const {
      return NORM ? __fmul_rn(x[i], NORM_ADDS_ONE ? __fadd_rn(weight[i], 1) : weight[i]) : x[i];
    }
  };

  const Quantize& args;
  const int64_t token;
  // Of this thread's pieces. float64 makes the order in which threads are added of no account.
  double squares = 0;

  // Where the block's threads hold the row exactly, the compiler may drop the checks of its end.
  __device__ int end() const {
    __builtin_assume(threadIdx.x < MAX_THREADS);
    return kIsWide && WHOLE_BLOCKS && !LONG_ROWS ? 1 << 30 : args.k;
  }

  __device__ Raw load(int index) const {
    Raw raw;
    raw.x = RawPiece::load(args.x + token * args.x_stride * kInBytes, end(), index);
    if (RESIDUAL)
      raw.residual =
          RawPiece::load(args.residual + token * args.residual_stride * kInBytes, end(), index);
    if (NORM) raw.weight = RawPiece::load(args.norm_weight, end(), index);
    return raw;
  }

  __device__ Piece unpack(Raw raw, int index, bool is_first_look) {
    Piece piece;
    if constexpr (RESIDUAL) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) piece.values[i] = __fadd_rn(raw.x[i], raw.residual[i]);
      raw.x = RawPiece::of(piece);
      if (is_first_look) raw.x.store(args.sums + token * args.k * kInBytes, end(), index);
    }
    float own_squares = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      piece.values[i] = raw.weighted(i);
      own_squares = __fadd_rn(own_squares, __fmul_rn(raw.x[i], raw.x[i]));
    }
    if (NORM && is_first_look) squares += own_squares;
    return piece;
  }

  // The floats to be rounded, from this warp's span after `first` pieces. Zeros follow the row.
  template <int kCount>
  __device__ Span<kCount> span(int first, bool is_first_look) {
    Span<kCount> span;
    Raw raw[kCount];
    span.first = first + threadIdx.x / kWarpSize * kCount * kWarpSize + threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kCount; ++i) raw[i] = load(span.index(i));
    if (kIsWide && !LONG_ROWS) prefetch(token + args.rows_ahead);
#pragma unroll
    for (int i = 0; i < kCount; ++i) span.pieces[i] = unpack(raw[i], span.index(i), is_first_look);
    rotate(span, args.k);
    return span;
  }

  template <class Visit>
  __device__ void for_each_span(bool is_first_look, Visit visit) {
    for (int first = 0; first < ceil_div(args.k, kPiece); first += kMostHeld * blockDim.x) {
      visit(span<kMostHeld>(first, is_first_look));
    }
  }

  __device__ void store(int index, uint2 bytes) const {
    int8_t* const values = args.values + token * args.values_stride;
    if constexpr (WHOLE_PIECES) {
      if (index * kPiece < end()) reinterpret_cast<uint2*>(values)[index] = bytes;
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const int input = index * kPiece + i;
        if (input < args.k) values[input] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
      }
    }
  }

  // The row is read again, from the cache, as its registers have been rotated.
  __device__ void store_norm(float root_mean_square) const {
    const float factor = __frcp_rn(root_mean_square);
#pragma unroll 4
    for (int index = threadIdx.x; index < ceil_div(args.k, kPiece); index += blockDim.x) {
      const Raw raw = load(index);
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) piece.values[i] = __fmul_rn(raw.weighted(i), factor);
      RawPiece::of(piece).store(args.normed + token * args.k * kInBytes, end(), index);
    }
  }

  // A block loads nothing while it rotates, so it asks the L2 for the row of a later one.
  __device__ void prefetch(int64_t later) const {
    const int at = threadIdx.x * kMostHeld * kPiece;
    if (later >= args.m || at >= args.k) return;
    prefetch_to_l2(args.x + (later * args.x_stride + at) * kInBytes);
    if (RESIDUAL) prefetch_to_l2(args.residual + (later * args.residual_stride + at) * kInBytes);
  }
};

__device__ inline double warp_sum(double value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

#if PER_TENSOR
// One block for each of the ranges.
extern "C" __global__ void __launch_bounds__(1024)
    find_ranges(const __grid_constant__ Quantize args) {
  wait_for_previous_kernel(/*admit_next=*/true);
  Range range;
  for (int64_t token = blockIdx.x; token < args.m; token += gridDim.x) {
    Row{args, token}.for_each_span(true, [&](const Span<kMostHeld>& span) { range.add(span); });
  }
  range.join_block();
  if (threadIdx.x == 0) args.ranges[blockIdx.x] = range;
}
#endif

template <int kHeld>
__device__ inline void quantize_row(const Quantize& args) {
  __shared__ double squares_of_warps[kWarpSize];
  const int token = blockIdx.x, thread = threadIdx.x, lane = thread % kWarpSize;
  // The GEMM that follows may fetch its weights once everything earlier has ended or, if they are
  // constant, at once. Memory then stays busy from one GEMM to the next.
  if (args.constant_weights) admit_next_kernel();
  wait_for_previous_kernel(/*admit_next=*/true);

  Range range;
  for (int i = thread; PER_TENSOR && i < args.range_count; i += blockDim.x) {
    range.add(args.ranges[i].high, args.ranges[i].low);
  }
  Grid given = {};
  if (STATIC) given.scale = __uint_as_float(args.x_scale.bits(token, args.m, 0, 0));
  if (STATIC && ASYMMETRIC) given.zero_point = args.x_zero_point.bits(token, args.m, 0, 0);

  Row row{args, token};
  Span<kHeld> held;
  if constexpr (LONG_ROWS) {
    row.for_each_span(true, [&](const Span<kMostHeld>& span) { range.add(span); });
  } else {
    range.add(held = row.span<kHeld>(0, true));
  }
  if constexpr (NORM) {
    const double squares = warp_sum(row.squares);
    if (lane == 0) squares_of_warps[thread / kWarpSize] = squares;
  }
  range.join_block();

  Grid grid = grid_for(range, given);
  const Divider divider(grid.scale);
  const auto finish = [&](Span<kHeld> span) {
    clamp(span, grid, divider);
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      row.store(span.index(i), rounded(span.pieces[i], grid, divider));
  };
  if constexpr (LONG_ROWS) {
    row.for_each_span(false, finish);
  } else {
    finish(held);
  }

  if (NORM && (KEEPS_NORM || thread < kWarpSize)) {
    const float squares = warp_sum(lane * kWarpSize < blockDim.x ? squares_of_warps[lane] : 0);
    const float root_mean_square = __fsqrt_rn(__fadd_rn(__fdiv_rn(squares, args.k), args.norm_eps));
    grid.scale = __fdiv_rn(grid.scale, root_mean_square);
    if (KEEPS_NORM) row.store_norm(root_mean_square);
  }
  if (thread == 0) args.scales[token] = grid.scale;
  if (thread == 0 && ASYMMETRIC) args.zero_points[token] = grid.zero_point;
}

// A piece past the row's end costs nearly as much as a real one, so a thread keeps no more than it
// must. That depends on M, which chooses the block's size, and so it cannot be a macro.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    quantize(const __grid_constant__ Quantize args) {
  if constexpr (!kIsWide && !LONG_ROWS) {
    if (args.k <= blockDim.x * kPiece) return quantize_row<1>(args);
    if (args.k <= 2 * blockDim.x * kPiece) return quantize_row<2>(args);
  }
  quantize_row<kMostHeld>(args);
}
