// What every kernel needs. NVRTC has no standard headers, so their few names are here too.
#pragma once

// The architecture whose instructions a kernel may use: 90 for sm_90. It is given where a GPU
// passes for an older one.
#ifndef LTTUNE_ARCH
#define LTTUNE_ARCH (__CUDA_ARCH__ / 10)
#endif

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

enum class Dtype { int32, float32, float16, bfloat16, float64, int8, float8_e4m3fn, int64 };

__host__ __device__ constexpr int item_bytes(Dtype dtype) {
  if (dtype == Dtype::int8 || dtype == Dtype::float8_e4m3fn) return 1;
  if (dtype == Dtype::float16 || dtype == Dtype::bfloat16) return 2;
  return dtype == Dtype::int32 || dtype == Dtype::float32 ? 4 : 8;
}

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

__host__ __device__ constexpr int ceil_div(int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From a list of int32 or of int64.
__device__ inline int64_t index_at(const void* list, int index_bytes, int64_t place) {
  return index_bytes == 4 ? static_cast<const int*>(list)[place]
                          : static_cast<const int64_t*>(list)[place];
}

// The sum over this lane and the lower ones.
__device__ inline int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

__device__ inline uint32_t warp_max(uint32_t value) {
#if LTTUNE_ARCH >= 80
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
#endif
}

template <Dtype kHalfDtype>
__device__ inline float widen(uint16_t bits) {
  if (kHalfDtype == Dtype::bfloat16) return __uint_as_float(uint32_t{bits} << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The nearest 16-bit float, with ties to even.
template <Dtype kHalfDtype>
__device__ inline uint16_t narrow(float value) {
  uint16_t half;
  if (kHalfDtype == Dtype::bfloat16) {  // sm_75 has no instruction for it.
    const uint32_t bits = __float_as_uint(value);
    half = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  }
  return half;
}

// Two of them in one word.
template <Dtype kHalfDtype>
__device__ inline uint32_t pack_halves(float low, float high) {
#if LTTUNE_ARCH >= 80
  uint32_t word;
  if (kHalfDtype == Dtype::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<kHalfDtype>(low) | uint32_t{narrow<kHalfDtype>(high)} << 16;
#endif
}

// Two of the nearest e4m3 values, from sm_89 on.
__device__ inline uint32_t pack_e4m3(float low, float high) {
  uint16_t bytes = 0;
#if LTTUNE_ARCH >= 89
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
#endif
  return bytes;
}

__device__ inline float rough_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float rough_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// From sm_90 on, a kernel launched as a dependent may start once all blocks of the one before it
// on the stream have called this.
__device__ inline void admit_next_kernel() {
#if LTTUNE_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a dependent must touch no global memory but constant weights.
__device__ inline void wait_for_previous_kernel(bool admit_next) {
#if LTTUNE_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (admit_next) admit_next_kernel();
}
