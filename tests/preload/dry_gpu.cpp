// A GPU on paper: the driver, and those functions of cuBLAS that refuse to work without one.
// Descriptors and an algorithm's attributes stay the real libcublasLt's, on which this depends.
//
// Every algorithm needs 32-byte alignment and, if it splits K, M KiB of workspace.

#include <cublasLt.h>
#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>
#include <set>

namespace {

constexpr int kRefusedM = 10, kFailingM = 9;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::mutex lock;
std::set<const void*> busy_workspaces;
CUdeviceptr next_address = 1ull << 40;

int setting(const cublasLtMatmulAlgo_t* algo, cublasLtMatmulAlgoConfigAttributes_t name) {
  int value = 0;
  size_t written;
  if (algo) cublasLtMatmulAlgoConfigGetAttribute(algo, name, &value, sizeof value, &written);
  return value;
}

uint64_t m_of(cublasLtMatrixLayout_t d) {
  uint64_t m = 0;
  size_t written;
  cublasLtMatrixLayoutGetAttribute(d, CUBLASLT_MATRIX_LAYOUT_COLS, &m, sizeof m, &written);
  return m;
}

}  // namespace

extern "C" {

// What a test may set. A context or a capture of zero means none.
long dry_context = 1, dry_capture, dry_is_full, dry_math_mode, dry_pointer_mode, dry_stream;
// What it may read: of the last launch, and counts. A tile of zero is the program's own algorithm.
long dry_tile, dry_a, dry_b, dry_d, dry_workspace, dry_workspace_bytes, dry_launch_stream;
long dry_launches, dry_collisions;

CUresult cuCtxGetId(CUcontext, unsigned long long* id) {
  return (*id = dry_context) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetDevice(CUdevice* device) { return *device = dry_context, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, device == 3 ? "NVIDIA A100" : "NVIDIA H100");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* sm_count, CUdevice_attribute, CUdevice) {
  return *sm_count = 132, CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return *id = reinterpret_cast<uintptr_t>(stream), CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph*, const CUgraphNode**, size_t*) {
  *status = dry_capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return *id = dry_capture, CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (dry_capture && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) abort();
  const std::lock_guard guard(lock);
  *address = next_address;
  next_address += bytes;
  return dry_is_full ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoInit(cublasLtHandle_t, cublasComputeType_t, cudaDataType_t,
                                      cudaDataType_t, cudaDataType_t, cudaDataType_t,
                                      cudaDataType_t, int, cublasLtMatmulAlgo_t* algo) {
  return *algo = {}, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCapGetAttribute(const cublasLtMatmulAlgo_t*,
                                                 cublasLtMatmulAlgoCapAttributes_t, void* value,
                                                 size_t, size_t*) {
  return *static_cast<uint32_t*>(value) = 32, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algo,
                                       cublasLtMatmulHeuristicResult_t* result) {
  result->workspaceSize = setting(algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1 ? m_of(d) << 10 : 0;
  return m_of(d) == kRefusedM ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t launch(int tile, const void* a, const void* b, void* d, void* workspace,
                             size_t workspace_bytes, cudaStream_t stream) {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) abort();
  std::unique_lock guard(lock);
  if (workspace) {
    dry_collisions += !busy_workspaces.insert(workspace).second;
    guard.unlock(), usleep(100), guard.lock();
    busy_workspaces.erase(workspace);
  }
  const auto number = [](const void* address) { return reinterpret_cast<long>(address); };
  dry_tile = tile, dry_a = number(a), dry_b = number(b), dry_d = number(d);
  dry_workspace = number(workspace), dry_workspace_bytes = workspace_bytes;
  dry_launch_stream = number(stream), ++dry_launches;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t, const void* b, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  if (algo && m_of(d_layout) == kFailingM) return CUBLAS_STATUS_EXECUTION_FAILED;
  return launch(setting(algo, CUBLASLT_ALGO_CONFIG_TILE_ID), a, b, d, workspace, workspace_bytes,
                stream);
}

cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                            const void*, const void* a, cudaDataType, int, const void* b,
                            cudaDataType, int, const void*, void* c, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return launch(0, a, b, c, nullptr, 0, reinterpret_cast<cudaStream_t>(dry_stream));
}

cublasStatus_t cublasGetStream_v2(cublasHandle_t, cudaStream_t* stream) {
  return *stream = reinterpret_cast<cudaStream_t>(dry_stream), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t, cublasPointerMode_t* mode) {
  return *mode = static_cast<cublasPointerMode_t>(dry_pointer_mode), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  return *mode = static_cast<cublasMath_t>(dry_math_mode), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetSmCountTarget(cublasHandle_t, int* count) {
  return *count = 0, CUBLAS_STATUS_SUCCESS;
}
}
