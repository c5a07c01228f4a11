// A scale, a bias or their like, as a caller gave it: an array with any stride, a number, or none.
#pragma once

#include "common/types.cuh"

// Strides count elements, and 0 repeats one value.
struct Term {
  uint64_t data;  // An address, a number's bits, or 0 if the term is absent.
  int64_t stride, group_stride;
  int is_number;
  Dtype dtype;

  // The bits of a float32 or an int32. An array may also be of the 16-bit dtype kMayBe.
  template <Dtype kMayBe = Dtype::float32>
  __device__ uint32_t bits(int index, int count, int group, uint32_t absent) const {
    if (index >= count) return absent;
    if (is_number) return data;
    if (!data) return absent;
    const int64_t at = index * stride + group * group_stride;
    if (item_bytes(kMayBe) != 2 || dtype != kMayBe)
      return reinterpret_cast<const uint32_t*>(data)[at];
    return __float_as_uint(widen<kMayBe>(reinterpret_cast<const uint16_t*>(data)[at]));
  }
};
