// Calls cuBLAS through the dynamic linker, as PyTorch's library does and ctypes does not.

#include <cublasLt.h>

extern "C" int call_matmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                           const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                           const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                           const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                           cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                           void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  return cublasLtMatmul(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d,
                        d_layout, algo, workspace, workspace_bytes, stream);
}

extern "C" int call_gemm_ex(cublasHandle_t handle, cublasOperation_t transpose_a, int m, int n,
                            int k, const void* alpha, const void* a, int a_stride, const void* b,
                            cudaDataType in, const void* beta, void* c, cudaDataType out,
                            cublasComputeType_t compute, cublasGemmAlgo_t algo) {
  return cublasGemmEx(handle, transpose_a, CUBLAS_OP_N, m, n, k, alpha, a, in, a_stride, b, in, k,
                      beta, c, out, m, compute, algo);
}
