// Hopper's warpgroup MMA, 64 x WGMMA_COLUMNS x 32, on int8 or e4m3, with both operands in shared
// memory.
#pragma once

#include "common/types.cuh"

// Inline PTX must name every register, so the lists are built up eight at a time.
#define EIGHT_SUMS(as, i)                                                          \
  as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3]), as(sums[i + 4]), \
      as(sums[i + 5]), as(sums[i + 6]), as(sums[i + 7])
#define SUMS_16(as) EIGHT_SUMS(as, 0)
#define SUMS_32(as) SUMS_16(as), EIGHT_SUMS(as, 8)
#define SUMS_48(as) SUMS_32(as), EIGHT_SUMS(as, 16)
#define SUMS_64(as) SUMS_48(as), EIGHT_SUMS(as, 24)
#define SUMS_80(as) SUMS_64(as), EIGHT_SUMS(as, 32)
#define SUMS_96(as) SUMS_80(as), EIGHT_SUMS(as, 40)
#define SUMS_112(as) SUMS_96(as), EIGHT_SUMS(as, 48)
#define SUMS_128(as) SUMS_112(as), EIGHT_SUMS(as, 56)
#define SUMS_144(as) SUMS_128(as), EIGHT_SUMS(as, 64)
#define SUMS_160(as) SUMS_144(as), EIGHT_SUMS(as, 72)
#define SUMS_176(as) SUMS_160(as), EIGHT_SUMS(as, 80)
#define SUMS_192(as) SUMS_176(as), EIGHT_SUMS(as, 88)
#define SUMS_208(as) SUMS_192(as), EIGHT_SUMS(as, 96)
#define SUMS_224(as) SUMS_208(as), EIGHT_SUMS(as, 104)
#define SUMS_240(as) SUMS_224(as), EIGHT_SUMS(as, 112)
#define SUMS_256(as) SUMS_240(as), EIGHT_SUMS(as, 120)
#define REGISTERS_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define REGISTERS_32 REGISTERS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define REGISTERS_48 REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define REGISTERS_64 REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define REGISTERS_80 REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define REGISTERS_96 REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define REGISTERS_112 REGISTERS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define REGISTERS_128 REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define REGISTERS_144 REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define REGISTERS_160 REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define REGISTERS_176 REGISTERS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define REGISTERS_192 REGISTERS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define REGISTERS_208 REGISTERS_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define REGISTERS_224 REGISTERS_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define REGISTERS_240 REGISTERS_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define REGISTERS_256 REGISTERS_240 ", %123, %124, %125, %126, %127, %128, %129, %130"

#define WGMMA_EXPANDED(columns, types, signs, constraint)                                \
  asm volatile(                                                                          \
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; "                                           \
      "wgmma.mma_async.sync.aligned.m64n" #columns "k32." types " {" REGISTERS_##columns \
      "}, %0, %1, p" signs "; }"                                                         \
      : "+l"(a), "+l"(b), "+r"(accumulate), SUMS_##columns(constraint))
#define WGMMA(columns, types, signs, constraint) WGMMA_EXPANDED(columns, types, signs, constraint)

// sums = a * b^T, plus the old sums if `accumulate`. The descriptors come first among the
// operands, as outputs, only so that their numbers do not depend on the count of sums.
__device__ inline void wgmma(int (&sums)[WGMMA_COLUMNS / 2], uint64_t a, uint64_t b,
                             int accumulate) {
  WGMMA(WGMMA_COLUMNS, "s32.s8.s8", "", "+r");
}

__device__ inline void wgmma(float (&sums)[WGMMA_COLUMNS / 2], uint64_t a, uint64_t b,
                             int accumulate) {
  WGMMA(WGMMA_COLUMNS, "f32.e4m3.e4m3", ", 1, 1", "+f");
}

// Describes rows of 128 bytes under TMA's 128-byte swizzle, from a shared-memory address on.
__device__ inline uint64_t operand_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowsApart = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kEightRowsApart | (address & 0x3ffff) >> 4;
}

__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsInFlight>
__device__ inline void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsInFlight) : "memory");
}

// Keeps the compiler from reading the sums before the wait that precedes this call.
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Warpgroups trade registers: the one that only issues copies gives up what the others need.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
