// Per-token symmetric int8: scale = max |x| / 127, and value = round(x / scale), ties to even.
//
// A block owns a row, and keeps it in registers between finding its maximum and rounding it. A
// thread loads WIDTH elements of IN_DTYPE at a time: 16 bytes, or one where rows are not aligned.
#include "common/types.cuh"

constexpr Dtype kInDtype = Dtype::IN_DTYPE;
constexpr int kItemBytes = kInDtype == Dtype::float32 ? 4 : 2;
constexpr int kHeld = 4;  // Loads that a thread keeps; the rest of a longer row is read twice.
constexpr uint32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

struct Quantize {
  const char* x;
  int8_t* values;
  float* scales;
  int64_t x_stride, k;
};

struct alignas(kItemBytes* WIDTH) Piece {
  uint16_t halves[kItemBytes / 2 * WIDTH];

  __device__ float operator[](int i) const {
    if constexpr (kInDtype == Dtype::float32) {
      return __uint_as_float(halves[2 * i] | uint32_t{halves[2 * i + 1]} << 16);
    } else {
      return widen<kInDtype>(halves[i]);
    }
  }

  // As integers, magnitudes keep their order and NaN comes last, so a maximum cannot lose it.
  __device__ uint32_t largest_bits() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) largest = max(largest, __float_as_uint((*this)[i]) << 1 >> 1);
    return largest;
  }
};

struct alignas(WIDTH) Rounded {
  int8_t values[WIDTH];
};

// Divides by one scale many times. A reciprocal and one correction give the correctly rounded
// quotient in three instructions, once a tiny scale has been moved up, out of underflow's way.
struct Divider {
  float boost, scale, reciprocal;

  __device__ explicit Divider(float given)
      : boost(given < 0x1p-80f ? 0x1p80f : 1), scale(given * boost), reciprocal(__frcp_rn(scale)) {}

  __device__ Rounded operator()(const Piece piece) const {
    Rounded rounded = {};
    if (!(scale > 0)) return rounded;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float value = __fmul_rn(piece[i], boost), rough = __fmul_rn(value, reciprocal);
      const float quotient = __fmaf_rn(__fmaf_rn(-rough, scale, value), reciprocal, rough);
      rounded.values[i] = __float2int_rn(fmaxf(-127, fminf(127, quotient)));
    }
    return rounded;
  }
};

__device__ inline uint32_t block_max(uint32_t value) {
  __shared__ uint32_t of_warps[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  value = __reduce_max_sync(kAllLanes, value);
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpSize ? of_warps[lane] : 0);
}

extern "C" __global__ void __launch_bounds__(1024) quantize(const __grid_constant__ Quantize args) {
  const auto* const x =
      reinterpret_cast<const Piece*>(args.x + blockIdx.x * args.x_stride * kItemBytes);
  auto* const values = reinterpret_cast<Rounded*>(args.values + blockIdx.x * args.k);
  const int pieces = args.k / WIDTH, first = threadIdx.x, step = blockDim.x;
  // Once everything earlier has ended, the GEMM that follows may start to fetch its weights.
  wait_for_previous_kernel(/*admit_next=*/true);

  Piece held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = {};
    if (first + i * step < pieces) held[i] = x[first + i * step];
  }
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) largest = max(largest, held[i].largest_bits());
  for (int at = first + kHeld * step; at < pieces; at += step) {
    largest = max(largest, Piece(x[at]).largest_bits());
  }
  largest = block_max(largest);

  const float scale = __fdiv_rn(__uint_as_float(largest < kInfinityBits ? largest : kNanBits), 127);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
  const Divider divide(scale);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < pieces) values[first + i * step] = divide(held[i]);
  }
  for (int at = first + kHeld * step; at < pieces; at += step) values[at] = divide(x[at]);
}
