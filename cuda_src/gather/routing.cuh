// The experts that tokens chose, and their sorted form, which route.cu makes.
//
// A slot is one choice of one token, and a row of the output. The slots whose expert does not
// exist are a last group, numbered group_count. Their rows of the output are zero.
#pragma once

#include "common/types.cuh"

struct Choices {
  const void* experts;
  int64_t token_stride, choice_stride;
  int slots, top_k, index_bytes, group_count;

  __device__ bool is_dense() const { return choice_stride == 1 && token_stride == top_k; }

  __device__ int64_t expert_at(int64_t place) const {
    return index_at(experts, index_bytes, place);
  }

  __device__ int group_for(int64_t expert) const {
    return uint64_t(expert) < group_count ? expert : group_count;
  }

  __device__ int group_of(uint32_t slot) const {
    return group_for(
        expert_at(is_dense() ? slot : slot / top_k * token_stride + slot % top_k * choice_stride));
  }
};

struct alignas(16) Group {
  int index;
  int first, count;  // Its part of the sorted slots.
  int first_tile;
};

// Each group's slots fill tiles of one height. There is a list for each height that a kernel has.
struct Sorted {
  const Group* groups;  // The last group, and then that of each tile of the others.
  const int* slots;

  // Its first tile is the count of the tiles that have an expert.
  __device__ const Group& without_expert() const { return groups[0]; }
  __device__ const Group& group_of_tile(int tile) const { return groups[1 + tile]; }
};
