// Reading any dtype as float64.
#pragma once

#include "common/types.cuh"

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
