// Quantises activations. A block owns a token's row, and keeps it in registers between finding its
// range and rounding it. The arithmetic is in rotation.cuh and rounding.cuh.
//
// PER_TENSOR    gives all tokens one range, of which `find_ranges` has found the parts before.
// NORM          quantises the row's RMSNorm. The row times the norm's weight gives the values, and
//               only their scale is divided by the root mean square. So one reduction will do.
// CENTERS       makes that a LayerNorm, with a weight for each sample and, if NORM_BIAS, a bias.
//               Its mean and variance take a first look at the row, which leaves that in the L1.
// NORM_ADDS_ONE multiplies by one more than the weight, as Gemma does.
// KEEPS_NORM    also stores the norm's floats.
// RESIDUAL      first adds a row to x's. It stores their sum, unless it stores the norm's floats.
// WHOLE_PIECES  says that rows of `values` start on 8 bytes, and have room to end on them.
// MAX_THREADS   sets how many registers a thread may have.
// LONG_ROWS     do not fit in a block's registers, and are read twice.
#include "common/term.cuh"
#include "operands/rounding.cuh"

constexpr int kMostHeld = 4;  // Pieces in a thread.
static_assert(NORM ? !STATIC && !PER_TENSOR : !RESIDUAL && !KEEPS_NORM && !CENTERS);
static_assert(CENTERS || !NORM_BIAS);
constexpr bool kIsRmsNorm = NORM && !CENTERS;

struct Quantize {
  const char *x, *residual, *norm_weight, *norm_bias;
  int8_t* values;
  float* scales;
  int* zero_points;
  char *sums, *normed;  // Without padding.
  Range* ranges;
  Term x_scale, x_zero_point;  // The static ones.
  int64_t x_stride, residual_stride, values_stride;
  int64_t norm_weight_stride, norm_bias_stride;  // From one sample to the next.
  int m, k, sample_tokens, range_count, constant_weights, rows_ahead;
  float norm_eps;
};

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline double warp_sum(double value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A sum over the block's threads. A barrier comes between `add` and `total`.
struct BlockSum {
  double of_warps[kWarpSize];

  __device__ void add(double own) {
    own = warp_sum(own);
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = own;
  }

  __device__ double total() const {
    const int lane = threadIdx.x % kWarpSize;
    return warp_sum(lane * kWarpSize < blockDim.x ? of_warps[lane] : 0);
  }
};

struct Row {
  struct Raw {
    RawPiece x, residual, weight, bias;

    __device__ Raw with_residual() const {
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) piece.values[i] = __fadd_rn(x[i], residual[i]);
      return {RESIDUAL ? RawPiece::of(piece) : x, residual, weight, bias};
    }

    __device__ float weighted(float value, int i) const {
      return NORM ? __fmul_rn(value, NORM_ADDS_ONE ? __fadd_rn(weight[i], 1) : weight[i]) : value;
    }
  };

  const Quantize& args;
  const int64_t token;
  // Of this thread's pieces. float64 makes the order in which threads are added of no account.
  double squares = 0;
  float mean = 0, factor = 0;  // Of a LayerNorm.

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
    const int64_t sample = CENTERS ? int(token) / args.sample_tokens : 0;
    if (NORM)
      raw.weight = RawPiece::load(args.norm_weight + sample * args.norm_weight_stride * kInBytes,
                                  end(), index);
    if (NORM_BIAS)
      raw.bias =
          RawPiece::load(args.norm_bias + sample * args.norm_bias_stride * kInBytes, end(), index);
    return raw;
  }

  // A piece's sums are taken about its first element, so that a large mean costs no digits.
  __device__ void find_mean_and_factor() {
    __shared__ BlockSum sums, squared;
    double sum = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < ceil_div(args.k, kPiece); index += blockDim.x) {
      const Raw raw = load(index).with_residual();
      float offsets = 0, own_squares = 0;
#pragma unroll
      for (int i = 1; i < kPiece; ++i) {
        const float offset = __fsub_rn(raw.x[i], raw.x[0]);
        offsets = __fadd_rn(offsets, offset);
        own_squares = __fadd_rn(own_squares, __fmul_rn(offset, offset));
      }
      const double first = raw.x[0], own = kPiece * first + offsets;
      sum += own, squares += own_squares + first * (own + offsets);
    }
    sums.add(sum), squared.add(squares);
    __syncthreads();
    sum = sums.total();
    const float spread = fmaxf(0, squared.total() * args.k - sum * sum);
    const float variance = __fdiv_rn(__fdiv_rn(spread, args.k), args.k);
    mean = __fdiv_rn(sum, args.k);
    factor = __frcp_rn(__fsqrt_rn(__fadd_rn(variance, args.norm_eps)));
  }

  __device__ float layer_normed(const Raw& raw, int index, int i) const {
    const float value = raw.weighted(__fmul_rn(__fsub_rn(raw.x[i], mean), factor), i);
    if (index * kPiece + i >= end()) return 0;
    return NORM_BIAS ? __fadd_rn(value, raw.bias[i]) : value;
  }

  __device__ void store_floats(char* rows, int index, const RawPiece& floats) const {
    floats.store(rows + token * args.k * kInBytes, end(), index);
  }

  __device__ Piece unpack(Raw raw, int index, bool is_first_look) {
    Piece piece;
    raw = raw.with_residual();
    if (RESIDUAL && !KEEPS_NORM && is_first_look) store_floats(args.sums, index, raw.x);
    float own_squares = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      piece.values[i] = CENTERS ? layer_normed(raw, index, i) : raw.weighted(raw.x[i], i);
      own_squares = __fadd_rn(own_squares, __fmul_rn(raw.x[i], raw.x[i]));
    }
    if (kIsRmsNorm && is_first_look) squares += own_squares;
    if (CENTERS && KEEPS_NORM && is_first_look)
      store_floats(args.normed, index, RawPiece::of(piece));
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
    if (kIsWide && !LONG_ROWS) prefetch(token - args.rows_ahead);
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

  // An RMSNorm's. The row is read again, from the cache, as its registers have been rotated.
  __device__ void store_norm(float root_mean_square) const {
    const float factor = __frcp_rn(root_mean_square);
#pragma unroll 4
    for (int index = threadIdx.x; index < ceil_div(args.k, kPiece); index += blockDim.x) {
      const Raw raw = load(index).with_residual();
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPiece; ++i)
        piece.values[i] = __fmul_rn(raw.weighted(raw.x[i], i), factor);
      store_floats(args.normed, index, RawPiece::of(piece));
    }
  }

  // A block loads nothing while it rotates, so it asks the L2 for the row of a later one.
  __device__ void prefetch(int64_t later) const {
    const int at = threadIdx.x * kMostHeld * kPiece;
    if (later < 0 || at >= args.k) return;
    prefetch_to_l2(args.x + (later * args.x_stride + at) * kInBytes);
    if (RESIDUAL) prefetch_to_l2(args.residual + (later * args.residual_stride + at) * kInBytes);
  }
};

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
  __shared__ BlockSum squares;
  // The last rows come first, as the kernel before has left those in the L2. This one then leaves
  // the first rows there, with which the GEMM begins.
  const int token = args.m - 1 - blockIdx.x, thread = threadIdx.x;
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
  if constexpr (CENTERS) row.find_mean_and_factor();
  Span<kHeld> held;
  if constexpr (LONG_ROWS) {
    row.for_each_span(true, [&](const Span<kMostHeld>& span) { range.add(span); });
  } else {
    range.add(held = row.span<kHeld>(0, true));
  }
  if (kIsRmsNorm) squares.add(row.squares);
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

  if (kIsRmsNorm && (KEEPS_NORM || thread < kWarpSize)) {
    const float mean_square = __fdiv_rn(squares.total(), args.k);
    const float root_mean_square = __fsqrt_rn(__fadd_rn(mean_square, args.norm_eps));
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
