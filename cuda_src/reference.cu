// The float64 reference that float plans are checked against, and the comparison itself.
// It shares no code with the kernels that it judges, and uses no tensor core.
#include "types.cuh"

constexpr int kThreads = 256;

__device__ inline double from_e4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  const float size = exponent ? (8 + mantissa) << exponent : 2 * mantissa;
  return (bits & 127) == 127 ? __uint_as_float(~0u) : (bits & 128 ? -size : size) / 1024;
}

template <class Item>
__device__ inline Item item(const void* data, int64_t at) {
  return static_cast<const Item*>(data)[at];
}

__device__ inline double value(const void* data, Dtype dtype, int64_t at) {
  switch (dtype) {
    case Dtype::int8:
      return item<int8_t>(data, at);
    case Dtype::float8_e4m3fn:
      return from_e4m3(item<uint8_t>(data, at));
    case Dtype::float16:
      return widen<Dtype::float16>(item<uint16_t>(data, at));
    case Dtype::bfloat16:
      return widen<Dtype::bfloat16>(item<uint16_t>(data, at));
    case Dtype::float32:
      return item<float>(data, at);
    default:
      return item<double>(data, at);
  }
}

// Mirrors Product in lttune/cuda/reference.py. x and `expected` have no padding. An absent list of
// rows counts from 0, and an absent term is left out.
struct Product {
  const void *x, *w;
  const float *w_scale, *x_scale;
  const void* bias;
  const int *in_rows, *out_rows;
  int64_t w_k_stride, w_n_stride, scale_stride;
  void* expected;
  int m, k, n;
  Dtype dtype, bias_dtype, expected_dtype;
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
    for (int i = down; i < kTile; i += kSide) {
      const int k = first_k + across, row = first_row + i, channel = first_channel + i;
      x[across][i] = k < args.k && row < args.m
                         ? value(args.x, args.dtype, listed(args.in_rows, row) * args.k + k)
                         : 0;
      w[across][i] =
          k < args.k && channel < args.n
              ? value(args.w, args.dtype, k * args.w_k_stride + channel * args.w_n_stride)
              : 0;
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

struct Comparison {
  const void *found, *expected;
  uint64_t* mismatches;
  int64_t count;
  double relative, absolute;
  Dtype found_dtype, expected_dtype;
};

// Written so that NaN, on either side, is a mismatch.
extern "C" __global__ void count_mismatches(const Comparison args) {
  uint64_t mismatches = 0;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < args.count;
       i += int64_t{gridDim.x} * kThreads) {
    const double found = value(args.found, args.found_dtype, i);
    const double expected = value(args.expected, args.expected_dtype, i);
    const double allowed = isinf(expected) ? 0 : args.absolute + args.relative * fabs(expected);
    mismatches += !(found == expected || fabs(found - expected) <= allowed);
  }
  if (mismatches) atomicAdd(args.mismatches, mismatches);
}
