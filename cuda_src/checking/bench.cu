// The tuner's instruments: random data, a clock, a cache flush and the check of a plan's output.
#include "common/types.cuh"

constexpr int kThreads = 256;

// SplitMix64.
__device__ inline uint64_t random_bits(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

__device__ inline int64_t first_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * kThreads; }

struct Fill {
  uint64_t* words;
  int64_t count;
  uint64_t seed, random_mask, fixed_bits;
};

extern "C" __global__ void fill(const Fill args) {
  for (int64_t i = first_index(); i < args.count; i += grid_threads()) {
    args.words[i] = random_bits((args.seed << 40) + i) & args.random_mask | args.fixed_bits;
  }
}

struct Reading {
  uint64_t* nanoseconds;
};

__device__ inline uint64_t now_ns() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void read_clock(const Reading args) { *args.nanoseconds = now_ns(); }

struct Watch {
  uint64_t* longest_gap_ns;
  uint64_t duration_ns;
};

// The clock goes on while another process has its turn on the GPU, and this loop does not.
extern "C" __global__ void watch_clock(const Watch args) {
  uint64_t last = now_ns(), longest = 0;
  for (const uint64_t end = last + args.duration_ns; last < end;) {
    const uint64_t now = now_ns();
    longest = max(longest, now - last);
    last = now;
  }
  *args.longest_gap_ns = longest;
}

struct Span {
  const uint4* data;
  int64_t count;
};

// Reading pushes everything else out of L2, and leaves no dirty line for a later kernel to pay for.
extern "C" __global__ void read_through(const Span span) {
#pragma unroll 4
  for (int64_t i = first_index(); i < span.count; i += grid_threads()) {
    asm volatile("{ .reg .b32 a, b, c, d; ld.volatile.global.v4.b32 {a, b, c, d}, [%0]; }" ::"l"(
        span.data + i));
  }
}

// A row's checksum is its exact projection, modulo 2^64, on a vector of random odd numbers. One
// wrong element always changes it; several cancel with a chance of about 2^-32 at most.
__device__ inline uint64_t project(uint32_t bits, int channel) {
  return bits * (random_bits(channel) | 1);
}

// x and w have one stride, and y has no padding. The checksums start at zero.
struct Check {
  const int8_t *x, *w;
  const void* out;
  const float *w_scale, *x_scale;
  uint64_t* checksums;
  int m, k, n, stride;
  Dtype dtype;
};

// A block for each row of y.
extern "C" __global__ void checksum_output(const Check args) {
  const bool is_half = args.dtype == Dtype::float16 || args.dtype == Dtype::bfloat16;
  const int64_t row = int64_t{blockIdx.x} * args.n;
  uint64_t checksum = 0;
#pragma unroll 4
  for (int channel = threadIdx.x; channel < args.n; channel += kThreads) {
    checksum += project(is_half ? static_cast<const uint16_t*>(args.out)[row + channel]
                                : static_cast<const uint32_t*>(args.out)[row + channel],
                        channel);
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    checksum += __shfl_xor_sync(kAllLanes, checksum, distance);
  }
  if (threadIdx.x % kWarpSize == 0) atomicAdd(args.checksums + blockIdx.x, checksum);
}

// The reference shares no code with the kernels that it judges, and uses no tensor core.
__device__ __noinline__ uint32_t expected_bits(const Check& args, int sum, int token, int channel) {
  if (args.dtype == Dtype::int32) return sum;
  const float value = __fmul_rn(__fmul_rn(sum, args.w_scale[channel]), args.x_scale[token]);
  if (args.dtype == Dtype::float32) return __float_as_uint(value);
  return args.dtype == Dtype::float16 ? narrow<Dtype::float16>(value)
                                      : narrow<Dtype::bfloat16>(value);
}

__device__ inline int four_bytes(const Check& args, const int8_t* matrix, int rows, int64_t row,
                                 int at_k) {
  const int k = args.k;
  if (row >= rows || at_k >= k) return 0;
  const int8_t* const from = matrix + row * args.stride + at_k;
  if (k % 4 == 0) return *reinterpret_cast<const int*>(from);
  uint32_t word = 0;
  for (int i = 0; i < min(4, k - at_k); ++i) word |= uint32_t{uint8_t(from[i])} << 8 * i;
  return word;
}

// The checksums that a right y has, without storing y. A block takes 128 x 128 of it.
extern "C" __global__ void __launch_bounds__(kThreads) checksum_reference(const Check args) {
  constexpr int kTile = 128, kSide = 16, kEach = kTile / kSide;
  __shared__ __align__(16) int x[kSide][kTile + 4], w[kSide][kTile + 4];
  const int tiles_n = ceil_div(args.n, kTile);
  const int first_token = blockIdx.x / tiles_n * kTile,
            first_channel = blockIdx.x % tiles_n * kTile;
  const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;

  int sums[kEach][kEach] = {};
  for (int k = 0; k < args.k; k += 4 * kSide) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = down + i * kSide;
      x[across][row] = four_bytes(args, args.x, args.m, first_token + row, k + 4 * across);
      w[across][row] = four_bytes(args, args.w, args.n, first_channel + row, k + 4 * across);
    }
    __syncthreads();
#pragma unroll 2
    for (int word = 0; word < kSide; ++word) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        int& sum = sums[i / kEach][i % kEach];
        sum = __dp4a(x[word][down * kEach + i / kEach], w[word][across * kEach + i % kEach], sum);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int token = first_token + down * kEach + i;
    uint64_t checksum = 0;
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int channel = first_channel + across * kEach + j;
      if (token < args.m && channel < args.n) {
        checksum += project(expected_bits(args, sums[i][j], token, channel), channel);
      }
    }
    for (int distance = 1; distance < kSide; distance *= 2) {
      checksum += __shfl_xor_sync(kAllLanes, checksum, distance);
    }
    if (across == 0 && token < args.m) atomicAdd(args.checksums + token, checksum);
  }
}
