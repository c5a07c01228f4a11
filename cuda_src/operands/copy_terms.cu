// Copies a float GEMM's scales and bias into dense, aligned vectors, the only kind that cuBLASLt
// reads. The struct's x, w and out are where x_scale, w_scale and the bias go.
#include "gemm/gemm.cuh"

__device__ inline float* vector(const int8_t* address) {
  return reinterpret_cast<float*>(const_cast<int8_t*>(address));
}

extern "C" __global__ void copy_terms(const __grid_constant__ Gemm gemm) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const RowTerms channel = load_row_terms(gemm, i, gemm.n, 0);
  if (i < gemm.m) vector(gemm.x)[i] = load_token_terms(gemm, i).x_scale;
  if (i < gemm.n) vector(gemm.w)[i] = channel.w_scale;
  store_one(gemm, 0, i, float_bits(channel.bias));
}
