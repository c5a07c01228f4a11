// Copies a float GEMM's scales and bias into dense, aligned vectors, the only kind that cuBLASLt
// reads. The struct's x, w and y are where x_scale, w_scale and the bias go.
#include "gemm/gemm.cuh"

__device__ inline float* vector(const int8_t* address) {
  return reinterpret_cast<float*>(const_cast<int8_t*>(address));
}

extern "C" __global__ void copy_terms(const __grid_constant__ Gemm gemm) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < gemm.m) vector(gemm.x)[i] = load_x_scale(gemm, i);
  if (i < gemm.n) vector(gemm.w)[i] = load_w_scale(gemm, i);
  store_one(gemm, 0, i, float_bits(load_bias(gemm, i)));
}
