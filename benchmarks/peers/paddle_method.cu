// The search of PaddleNLP's tune_cublaslt_gemm, rebuilt as a baseline. It is in C++, as the
// original is, so that Python's overhead does not count against it. Built by
// benchmarks/peers/native.py.
//
// Every algorithm x tile x stages x custom option x swizzle, unsplit and with ten split counts
// under three reductions, runs 100 times on zeros with a device synchronise after each run.
// One thing is in its favour: it skips what needs more workspace than lttune's default limit.
#include <cublasLt.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <utility>
#include <vector>

namespace {

constexpr int kRuns = 100;
constexpr size_t kWorkspaceLimit = 32 << 20;

template <class Status>
void check(Status status) {
  if (status) throw std::runtime_error("a CUDA call failed");
}

struct Zeros {
  void* data = nullptr;
  explicit Zeros(size_t bytes) {
    check(cudaMalloc(&data, bytes));
    if (bytes) check(cudaMemset(data, 0, bytes));
  }
  ~Zeros() { cudaFree(data); }
};

std::vector<int> capability(const cublasLtMatmulAlgo_t& algo,
                            cublasLtMatmulAlgoCapAttributes_t which) {
  std::vector<int> values(1024);
  size_t bytes = 0;
  check(cublasLtMatmulAlgoCapGetAttribute(&algo, which, nullptr, 0, &bytes));
  values.resize(bytes / sizeof(int));
  if (bytes) check(cublasLtMatmulAlgoCapGetAttribute(&algo, which, values.data(), bytes, &bytes));
  return values;
}

std::vector<cublasLtMatmulAlgo_t> configurations(cublasLtHandle_t handle) {
  int ids[100], id_count = 0;
  check(cublasLtMatmulAlgoGetIds(handle, CUBLAS_COMPUTE_32I, CUDA_R_32I, CUDA_R_8I, CUDA_R_8I,
                                 CUDA_R_32I, CUDA_R_32I, 100, ids, &id_count));
  std::vector<cublasLtMatmulAlgo_t> all;
  for (int i = 0; i < id_count; ++i) {
    cublasLtMatmulAlgo_t algo;
    check(cublasLtMatmulAlgoInit(handle, CUBLAS_COMPUTE_32I, CUDA_R_32I, CUDA_R_8I, CUDA_R_8I,
                                 CUDA_R_32I, CUDA_R_32I, ids[i], &algo));
    const auto set = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, int value) {
      check(cublasLtMatmulAlgoConfigSetAttribute(&algo, attribute, &value, sizeof value));
    };
    auto stage_ids = capability(algo, CUBLASLT_ALGO_CAP_STAGES_IDS);
    if (stage_ids.empty()) stage_ids = {CUBLASLT_MATMUL_STAGES_UNDEFINED};
    const int max_option = capability(algo, CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX)[0];
    const int max_swizzle = capability(algo, CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT)[0];
    std::vector<std::pair<int, int>> splits = {{1, CUBLASLT_REDUCTION_SCHEME_NONE}};
    if (capability(algo, CUBLASLT_ALGO_CAP_SPLITK_SUPPORT)[0]) {
      for (int count : {1, 2, 3, 4, 5, 6, 8, 12, 16, 32})
        for (int reduction : {1, 2, 4}) splits.emplace_back(count, reduction);
    }
    for (int tile : capability(algo, CUBLASLT_ALGO_CAP_TILE_IDS))
      for (int stages : stage_ids)
        for (int option = 0; option <= max_option; ++option)
          for (int swizzle = 0; swizzle <= max_swizzle; ++swizzle)
            for (auto [count, reduction] : splits) {
              set(CUBLASLT_ALGO_CONFIG_TILE_ID, tile);
              set(CUBLASLT_ALGO_CONFIG_STAGES_ID, stages);
              set(CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, option);
              set(CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, swizzle);
              set(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, count);
              set(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, reduction);
              all.push_back(algo);
            }
  }
  return all;
}

}  // namespace

// Writes the winner to `best`. Returns how many configurations were timed, or -1 on an error.
extern "C" __attribute__((visibility("default"))) int paddle_search(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t d, size_t m, size_t k, size_t n,
    cublasLtMatmulAlgo_t* best) try {
  const Zeros x(m * k), w(n * k), y(m * n * sizeof(int));
  const int one = 1, zero = 0;
  cudaEvent_t start, stop;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  float best_ms = 0;
  int timed = 0;
  for (const auto& algo : configurations(handle)) {
    cublasLtMatmulHeuristicResult_t needs;
    if (cublasLtMatmulAlgoCheck(handle, operation, a, b, d, d, &algo, &needs)) continue;
    if (needs.workspaceSize > kWorkspaceLimit) continue;
    void* workspace = nullptr;
    check(cudaMalloc(&workspace, needs.workspaceSize));
    check(cudaEventRecord(start));
    bool refused = false;
    for (int run = 0; run < kRuns && !refused; ++run) {
      refused = cublasLtMatmul(handle, operation, &one, w.data, a, x.data, b, &zero, y.data, d,
                               y.data, d, &algo, workspace, needs.workspaceSize, nullptr);
      check(cudaDeviceSynchronize());
    }
    check(cudaEventRecord(stop));
    check(cudaEventSynchronize(stop));
    check(cudaFree(workspace));
    float time_ms = 0;
    check(cudaEventElapsedTime(&time_ms, start, stop));
    if (!refused && (!timed++ || time_ms < best_ms)) {
      best_ms = time_ms;
      *best = algo;
    }
  }
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(stop));
  return timed;
} catch (const std::runtime_error&) {
  return -1;
}
