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

// From sm_90 on, a kernel launched as a dependent starts while the one before it on the stream
// still runs. Until this returns it must touch no global memory but constant weights.
// `admit_next` then lets the next dependent start in its turn.
__device__ inline void wait_for_previous_kernel(bool admit_next) {
#if LTTUNE_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (admit_next) asm volatile("griddepcontrol.launch_dependents;");
#endif
}
