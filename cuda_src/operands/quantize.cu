// Quantises activations. A block owns a token's row, and keeps it in registers between finding its
// range and rounding it. The arithmetic is in rounding.cuh.
//
// PER_TENSOR    gives all tokens one range, of which `find_ranges` has found the parts before.
// NORM          quantises the row's RMSNorm. The row times the norm's weight gives the values, and
//               only their scale is divided by the root mean square. So one reduction will do.
// RESIDUAL      first adds a row to x's, and stores their sum.
// WHOLE_PIECES  says that rows of `values` start on 8 bytes, and have room to end on them.
// WHOLE_BLOCKS  says that all of a row is rotated. Without a branch, its pieces' shuffles overlap.
#include "common/term.cuh"
#include "operands/rounding.cuh"

// The most pieces that a thread keeps; the rest of a longer row is read twice.
constexpr int kMostHeld = NORM ? 2 : 4;
static_assert(NORM ? !STATIC && !PER_TENSOR : !RESIDUAL);

struct Quantize {
  const char *x, *residual, *norm_weight;
  int8_t* values;
  float* scales;
  int* zero_points;
  char* sums;  // Without padding.
  Range* ranges;
  Term x_scale, x_zero_point;  // The static ones.
  int64_t x_stride, residual_stride, values_stride;
  int m, k, range_count, constant_weights;
  float norm_eps;
};

struct Row {
  struct Raw {
    RawPiece x, residual, weight;
  };

  const Quantize& args;
  const int64_t token;
  // Of this thread's pieces. float64 makes the order in which threads are added of no account.
  double squares = 0;

  __device__ Raw load(int index) const {
    Raw raw;
    raw.x = RawPiece::load(args.x + token * args.x_stride * kInBytes, args.k, index);
    if (RESIDUAL)
      raw.residual =
          RawPiece::load(args.residual + token * args.residual_stride * kInBytes, args.k, index);
    if (NORM) raw.weight = RawPiece::load(args.norm_weight, args.k, index);
    return raw;
  }

  // The floats to be rounded. The whole warp must call this together, with adjacent pieces.
  __device__ Piece unpack(Raw raw, int index, bool is_first_look) {
    Piece piece;
    if constexpr (RESIDUAL) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) piece.values[i] = __fadd_rn(raw.x[i], raw.residual[i]);
      raw.x = RawPiece::of(piece);
      if (is_first_look) raw.x.store(args.sums + token * args.k * kInBytes, args.k, index);
    }
    float own_squares = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      piece.values[i] = NORM ? __fmul_rn(raw.x[i], raw.weight[i]) : raw.x[i];
      own_squares = __fadd_rn(own_squares, __fmul_rn(raw.x[i], raw.x[i]));
    }
    if (NORM && is_first_look) squares += own_squares;
    if (ROTATE && WHOLE_BLOCKS) return rotated(piece);
    return ROTATE ? rotated_if_whole(piece, args.k, index) : piece;
  }

  // Calls visit(piece, index) for this thread's pieces from `first` on, and perhaps one of zeros.
  template <class Visit>
  __device__ void for_each_piece(int first, bool is_first_look, Visit visit) {
    const int lane = threadIdx.x % kWarpSize, pieces = ceil_div(args.k, kPiece);
    for (int index = first + threadIdx.x; index - lane < pieces; index += blockDim.x) {
      visit(unpack(load(index), index, is_first_look), index);
    }
  }

  __device__ void store(int index, uint2 bytes) const {
    int8_t* const values = args.values + token * args.values_stride;
    if constexpr (WHOLE_PIECES) {
      reinterpret_cast<uint2*>(values)[index] = bytes;
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const int input = index * kPiece + i;
        if (input < args.k) values[input] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
      }
    }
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
    Row{args, token}.for_each_piece(0, true, [&](const Piece& piece, int) { range.add(piece); });
  }
  range.join_block();
  if (threadIdx.x == 0) args.ranges[blockIdx.x] = range;
}
#endif

template <int kHeld>
__device__ inline void quantize_row(const Quantize& args) {
  __shared__ double squares_of_warps[kWarpSize];
  const int token = blockIdx.x, thread = threadIdx.x, first_not_held = kHeld * blockDim.x;
  const auto index = [&](int i) { return int(i * blockDim.x + thread); };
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
  Row::Raw raw[kHeld];
  Piece held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) raw[i] = row.load(index(i));
#pragma unroll
  for (int i = 0; i < kHeld; ++i) range.add(held[i] = row.unpack(raw[i], index(i), true));
  if constexpr (kHeld == kMostHeld) {
    row.for_each_piece(first_not_held, true, [&](const Piece& piece, int) { range.add(piece); });
  }
  if constexpr (NORM) {
    const double squares = warp_sum(row.squares);
    if (thread % kWarpSize == 0) squares_of_warps[thread / kWarpSize] = squares;
  }
  range.join_block();

  Grid grid = grid_for(range, given);
  const Divider divider(grid.scale);
  const auto finish = [&](const Piece& piece, int at) {
    if (at < ceil_div(args.k, kPiece)) row.store(at, rounded(piece, grid, divider));
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) finish(held[i], index(i));
  if constexpr (kHeld == kMostHeld) row.for_each_piece(first_not_held, false, finish);

  if (NORM && thread < kWarpSize) {
    const float squares = warp_sum(thread * kWarpSize < blockDim.x ? squares_of_warps[thread] : 0);
    grid.scale =
        __fdiv_rn(grid.scale, __fsqrt_rn(__fadd_rn(__fdiv_rn(squares, args.k), args.norm_eps)));
  }
  if (thread == 0) args.scales[token] = grid.scale;
  if (thread == 0 && ASYMMETRIC) args.zero_points[token] = grid.zero_point;
}

// A piece past the row's end costs nearly as much as a real one, so a thread keeps no more than it
// must. That depends on M, which chooses the block's size, and so it cannot be a macro.
extern "C" __global__ void __launch_bounds__(1024) quantize(const __grid_constant__ Quantize args) {
  const int one_piece_each = blockDim.x * kPiece;
  if (args.k <= one_piece_each) {
    quantize_row<1>(args);
  } else if (kMostHeld > 2 && args.k <= 2 * one_piece_each) {
    quantize_row<2>(args);
  } else {
    quantize_row<kMostHeld>(args);
  }
}
