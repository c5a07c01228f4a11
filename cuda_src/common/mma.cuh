// The warp-level instructions of sm_80 and later. float16 runs on sm_75 too.
#pragma once

#include "common/types.cuh"

// sums[16x8] += a[16x32] * b[8x32]^T
__device__ inline void mma_16x8x32(int* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same for e4m3, from sm_89 on.
__device__ inline void mma_16x8x32(float* sums, uint4 a, uint32_t b0, uint32_t b1) {
#if LTTUNE_ARCH >= 89
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// sums[16x8] += a[16x16] * b[8x16]^T
template <Dtype kHalfDtype>
__device__ inline void mma_16x8x16(float* sums, uint4 a, uint32_t b0, uint32_t b1) {
#define MMA_OF(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kHalfDtype == Dtype::bfloat16) {
    MMA_OF("bf16");
  } else if constexpr (LTTUNE_ARCH < 80) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(half ? a.z : a.x), "r"(half ? a.w : a.y), "r"(half ? b1 : b0));
    }
  } else {
    MMA_OF("f16");
  }
#undef MMA_OF
}

// sums[16x8] += a[16x4] * b[8x4]^T. sm_90 does it at twice the rate of the two halves.
__device__ inline void mma_16x8x4(double* sums, double a_top, double a_bottom, double b) {
#if LTTUNE_ARCH == 90
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a_top), "d"(a_bottom), "d"(b));
#else
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[2 * h]), "+d"(sums[2 * h + 1])
        : "d"(h ? a_bottom : a_top), "d"(b));
  }
#endif
}

// Four blocks of 8 rows by 16 bytes. Lane 8i + r gives the address of row r of block i.
__device__ inline uint4 load_blocks(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// The same, with each block's 16-bit elements transposed.
__device__ inline uint4 load_transposed_blocks(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// Transposes a block of 16-bit elements that a warp holds in one word each.
__device__ inline uint32_t transpose_block(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// For what is used once: it stays out of L1.
__device__ inline uint4 load_streaming(const void* from) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

// Copies 16 bytes if `is_wanted`. It has no branch, so it can be scheduled among the MMAs.
__device__ inline void copy_whole_async(uint32_t to, const void* from, bool is_wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; "
      "}" ::"r"(to),
      "l"(from), "r"(int{is_wanted})
      : "memory");
}

// Copies `bytes` bytes, at most kWidth, and fills the rest of those with zeros. Only a copy of 16
// can bypass L1.
template <int kWidth = 16, bool kKeepInL1 = false>
__device__ inline void copy_async(uint32_t to, const void* from, int bytes) {
  if constexpr (kWidth == 16 && !kKeepInL1) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(kWidth)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsInFlight>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsInFlight) : "memory");
}
