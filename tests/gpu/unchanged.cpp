// A program that knows nothing of lttune: one int8 GEMM on cuBLASLt, with no algorithm and no
// workspace, before and after a reset of the device. Exits with 1 if a result is not the CPU's.

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call)                                          \
  if (const int status = (call)) {                           \
    std::fprintf(stderr, "%s returned %d\n", #call, status); \
    std::exit(1);                                            \
  }

constexpr int kM = 64, kK = 8192, kN = 256;

void multiply() {
  std::vector<std::int8_t> inputs((kM + kN) * kK);
  for (std::int8_t& value : inputs) value = static_cast<std::int8_t>(std::rand());
  void *x, *y;
  CHECK(cudaMalloc(&x, inputs.size()));
  CHECK(cudaMalloc(&y, kM * kN * sizeof(int)));
  CHECK(cudaMemcpy(x, inputs.data(), inputs.size(), cudaMemcpyHostToDevice));
  const void* w = static_cast<std::int8_t*>(x) + kM * kK;

  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, d;
  const int transposed = CUBLAS_OP_T, one = 1, zero = 0;
  CHECK(cublasLtCreate(&handle));
  CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32I, CUDA_R_32I));
  CHECK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, 4));
  CHECK(cublasLtMatrixLayoutCreate(&a, CUDA_R_8I, kK, kN, kK));
  CHECK(cublasLtMatrixLayoutCreate(&b, CUDA_R_8I, kK, kM, kK));
  CHECK(cublasLtMatrixLayoutCreate(&d, CUDA_R_32I, kN, kM, kN));
  CHECK(cublasLtMatmul(handle, operation, &one, w, a, x, b, &zero, y, d, y, d, nullptr, nullptr, 0,
                       nullptr));
  std::vector<int> sums(kM * kN);
  CHECK(cudaMemcpy(sums.data(), y, kM * kN * sizeof(int), cudaMemcpyDeviceToHost));
  CHECK(cublasLtDestroy(handle));

  for (int at = 0; at < kM * kN; ++at) {
    int sum = 0;
    for (int i = 0; i < kK; ++i) sum += inputs[at / kN * kK + i] * inputs[(kM + at % kN) * kK + i];
    CHECK(sum != sums[at]);
  }
}

int main() {
  multiply();
  CHECK(cudaDeviceReset());
  multiply();
}
