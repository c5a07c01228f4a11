// Quantises activations, a block for each token. The arithmetic is in rounding.cuh.
//
// PER_TENSOR    gives all tokens one range, of which `find_ranges` has found the parts before.
// WHOLE_PIECES  says that rows of `values` start on 8 bytes, and have room to end on them.
#include "common/term.cuh"
#include "operands/rounding.cuh"

struct Quantize {
  const char* x;
  int8_t* values;
  float* scales;
  int* zero_points;
  Range* ranges;
  Term x_scale, x_zero_point;  // The static ones.
  int64_t x_stride, values_stride;
  int m, k, range_count;

  __device__ const char* row(int64_t token) const { return x + token * x_stride * kInBytes; }
};

#if PER_TENSOR
// One block for each of the ranges.
extern "C" __global__ void __launch_bounds__(1024)
    find_ranges(const __grid_constant__ Quantize args) {
  wait_for_previous_kernel(/*admit_next=*/true);
  Range range;
  for (int64_t token = blockIdx.x; token < args.m; token += gridDim.x) {
    for_each_piece(args.row(token), args.k, 0, [&](const Piece& piece, int) { range.add(piece); });
  }
  range.join_block();
  if (threadIdx.x == 0) args.ranges[blockIdx.x] = range;
}
#endif

extern "C" __global__ void __launch_bounds__(1024) quantize(const __grid_constant__ Quantize args) {
  const int token = blockIdx.x;
  int8_t* const values = args.values + token * args.values_stride;
  // Once everything earlier has ended, the GEMM that follows may start to fetch its weights.
  wait_for_previous_kernel(/*admit_next=*/true);

  Range range;
  for (int i = threadIdx.x; PER_TENSOR && i < args.range_count; i += blockDim.x) {
    range.add(args.ranges[i].high, args.ranges[i].low);
  }
  Grid given = {};
  if (STATIC) given.scale = __uint_as_float(args.x_scale.bits(token, args.m, 0, 0));
  if (STATIC && ASYMMETRIC) given.zero_point = args.x_zero_point.bits(token, args.m, 0, 0);

  const Grid grid = quantize_row(args.row(token), args.k, range, given, [&](int at, uint2 bytes) {
    if constexpr (WHOLE_PIECES) {
      reinterpret_cast<uint2*>(values)[at] = bytes;
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const int input = at * kPiece + i;
        if (input < args.k) values[input] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
      }
    }
  });
  if (threadIdx.x == 0) args.scales[token] = grid.scale;
  if (threadIdx.x == 0 && ASYMMETRIC) args.zero_points[token] = grid.zero_point;
}
