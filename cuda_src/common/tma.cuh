// Hopper's copy engine, the barriers that it signals, and clusters of blocks.
#pragma once

#include "common/types.cuh"

constexpr int kBoxK = 128;  // The width of a box, and of its swizzle.

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Lets wgmma read what cp.async has written.
__device__ inline void fence_for_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane. Unlike a test of the lane's number, it lets the compiler use uniform registers.
__device__ inline bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The same shared-memory location in block `rank` of this cluster.
__device__ inline uint32_t address_in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void store_in_cluster(uint32_t address, uint4 words) {
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Waits for every live thread of the cluster, and makes their writes visible.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same without the memory fence, which would wait for every store in flight.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Numbered barriers, for a part of the block.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Completes a phase once its arrivals, and the bytes that they announced, are all in.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }

  // Orders the inits before their use by the copy engine and by other blocks.
  __device__ static void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     address_in_block(shared_address(this), rank))
                 : "memory");
  }

  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Copies the map's box at (row, k) to the same address in each block whose bit is set in
// `blocks`, and counts its bytes on each one's `barrier`. What lies past an edge arrives as zeros.
//
// A box that `is_read_once` leaves the L2 first, so that activations, scales and code stay in it.
// Any other gets no policy at all: even evict_normal slows down the loads of what many blocks read.
__device__ inline void load_box(uint32_t to, const TensorMap& map, int row, int k, Barrier& barrier,
                                uint16_t blocks = 1, bool is_read_once = false) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define LOAD_BOX(modifiers, operands)                                                         \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
      " [%0], [%1, {%2, %3}], [%4]" operands ";" ::"r"(to),                                   \
      "l"(&map), "r"(k), "r"(row), "r"(shared_address(&barrier)), "h"(blocks), "l"(policy)    \
      : "memory")
  const bool is_shared = blocks & (blocks - 1);
  if (is_shared && is_read_once) {
    LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %5, %6");
  } else if (is_shared) {
    LOAD_BOX(".multicast::cluster", ", %5");
  } else if (is_read_once) {
    LOAD_BOX(".L2::cache_hint", ", %6");
  } else {
    LOAD_BOX("", "");
  }
#undef LOAD_BOX
}
