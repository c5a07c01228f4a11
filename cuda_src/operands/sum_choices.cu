// The end of an expert layer: each token's rows, weighted and added up in the order of its choices.
// Every step is rounded to float32. A thread takes one piece of one token.
#include "operands/pieces.cuh"

constexpr Dtype kWeightDtype = Dtype::WEIGHT_DTYPE;
constexpr int kThreads = 128;

struct SumChoices {
  const char *y, *weights;
  char* out;  // Without padding.
  int64_t y_stride, token_stride, choice_stride;
  int n, top_k;

  __device__ float weight(int64_t token, int choice) const {
    const int64_t at = token * token_stride + choice * choice_stride;
    if constexpr (kWeightDtype == Dtype::float32)
      return reinterpret_cast<const float*>(weights)[at];
    else
      return widen<kWeightDtype>(reinterpret_cast<const uint16_t*>(weights)[at]);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    sum_choices(const __grid_constant__ SumChoices args) {
  const int blocks_n = ceil_div(args.n, kThreads * kPiece);
  const int64_t token = blockIdx.x / blocks_n;
  const int index = blockIdx.x % blocks_n * kThreads + threadIdx.x;
  wait_for_previous_kernel(/*admit_next=*/true);

  Piece sum = {};
#pragma unroll 4
  for (int choice = 0; choice < args.top_k; ++choice) {
    const char* const row = args.y + (token * args.top_k + choice) * args.y_stride * kInBytes;
    const RawPiece raw = RawPiece::load(row, args.n, index);
    const float weight = args.weight(token, choice);
#pragma unroll
    for (int i = 0; i < kPiece; ++i)
      sum.values[i] = __fadd_rn(sum.values[i], __fmul_rn(raw[i], weight));
  }
  RawPiece::of(sum).store(args.out + token * args.n * kInBytes, args.n, index);
}
