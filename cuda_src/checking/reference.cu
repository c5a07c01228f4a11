// The float64 reference that float plans are checked against.
// It shares no code with the kernels that it judges, and uses no tensor core.
#include "checking/values.cuh"

constexpr Dtype kInDtype = Dtype::IN_DTYPE;
constexpr int kThreads = 256;

// x and `expected` have no padding. An absent
// list of rows counts from 0, and an absent term is left out.
struct Product {
  const void *x, *w;
  const float *w_scale, *x_scale;
  const void* bias;
  const int *in_rows, *out_rows;
  int64_t w_k_stride, w_n_stride, scale_stride;
  void* expected;
  int m, k, n;
  Dtype bias_dtype, expected_dtype;
};

// expected[out_rows[i]] += x[in_rows[i]] w * w_scale * x_scale + bias. A block takes 128 x 128.
extern "C" __global__ void __launch_bounds__(kThreads) add_product(const Product args) {
  constexpr int kTile = 128, kSide = 16, kEach = kTile / kSide;
  __shared__ double x[kSide][kTile + 1], w[kSide][kTile + 1];
  const int tiles_n = ceil_div(args.n, kTile);
  const int first_row = blockIdx.x / tiles_n * kTile, first_channel = blockIdx.x % tiles_n * kTile;
  const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;
  const auto listed = [](const int* rows, int i) -> int64_t { return rows ? rows[i] : i; };

  double sums[kEach][kEach] = {};
  for (int first_k = 0; first_k < args.k; first_k += kSide) {
#pragma unroll
    for (int part = 0; part < kEach; ++part) {
      // Past an edge the last value is read, so that no load is behind a branch.
      const int i = down + part * kSide, k = min(first_k + across, args.k - 1);
      const int64_t row = listed(args.in_rows, min(first_row + i, args.m - 1));
      const int channel = min(first_channel + i, args.n - 1);
      x[across][i] = value(args.x, kInDtype, row * args.k + k);
      w[across][i] = value(args.w, kInDtype, k * args.w_k_stride + channel * args.w_n_stride);
      if (first_k + across >= args.k) x[across][i] = w[across][i] = 0;
    }
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < kSide; ++k) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i / kEach][i % kEach] +=
            x[k][down + i / kEach * kSide] * w[k][across + i % kEach * kSide];
      }
    }
    __syncthreads();
  }

  double results[kEach * kEach];  // Looping over a copy keeps `sums` in registers.
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) results[i] = sums[i / kEach][i % kEach];
#pragma unroll 1
  for (int i = 0; i < kEach * kEach; ++i) {
    const int row = first_row + down + i / kEach * kSide;
    const int channel = first_channel + across + i % kEach * kSide;
    if (row >= args.m || channel >= args.n) continue;
    double sum = results[i];
    if (args.w_scale) sum *= args.w_scale[channel * args.scale_stride];
    if (args.x_scale) sum *= args.x_scale[listed(args.in_rows, row) * args.scale_stride];
    if (args.bias) sum += value(args.bias, args.bias_dtype, channel);
    const int64_t at = listed(args.out_rows, row) * args.n + channel;
    if (args.expected_dtype == Dtype::float64) {
      static_cast<double*>(args.expected)[at] += sum;
    } else {
      static_cast<float*>(args.expected)[at] += sum;
    }
  }
}
