// From a cache to a cublasLtMatmulAlgo_t. The counterpart of lttune/cuda/lt/algorithms.py.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <string>

#include "cache.hpp"
#include "numbers.hpp"
#include "selection.hpp"

namespace lttune {
namespace detail {

// False if the library says "not this algorithm"; throws if something broke.
inline bool accepted(cublasStatus_t status, const std::string& function) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return true;
    case CUBLAS_STATUS_INVALID_VALUE:
    case CUBLAS_STATUS_ARCH_MISMATCH:
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return false;
    default:
      throw Error(function + " failed: " + cublasLtGetStatusName(status));
  }
}

// An attribute that already has the value is left alone, as it was when the plan was timed.
template <typename T>
bool set_attribute(cublasLtMatmulAlgo_t& algo, cublasLtMatmulAlgoConfigAttributes_t attribute,
                   T value) {
  T current = 0;
  std::size_t written = 0;
  const cublasStatus_t got =
      cublasLtMatmulAlgoConfigGetAttribute(&algo, attribute, &current, sizeof current, &written);
  if (!accepted(got, "cublasLtMatmulAlgoConfigGetAttribute")) return false;
  return current == value ||
         accepted(cublasLtMatmulAlgoConfigSetAttribute(&algo, attribute, &value, sizeof value),
                  "cublasLtMatmulAlgoConfigSetAttribute");
}

inline bool configure(cublasLtMatmulAlgo_t& algo, const LtPlan& plan) {
  return set_attributes(plan, [&](Config attribute, auto value) {
    return set_attribute(algo, static_cast<cublasLtMatmulAlgoConfigAttributes_t>(attribute), value);
  });
}

inline cudaDataType_t data_type(const std::string& dtype) {
  for (const auto& known : kDtypes) {
    if (known.name == dtype) return static_cast<cudaDataType_t>(known.type);
  }
  throw Error("no GEMM is tuned for the dtype " + dtype);
}

// Asked of the library itself, which may be another release than the header.
inline std::string cublaslt_version() { return version_text(cublasLtGetVersion()); }

inline std::string current_gpu() {
  int device = 0;
  cudaDeviceProp properties{};
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&properties, device);
  if (status != cudaSuccess) {
    throw Error(std::string("cannot name the current GPU: ") + cudaGetErrorString(status));
  }
  return properties.name;
}

}  // namespace detail

// The algorithm that `plan` describes, or nothing if cuBLASLt refuses it.
// It does not ask where the plan was tuned; `choose` does.
inline std::optional<cublasLtMatmulAlgo_t> unchecked_algo(cublasLtHandle_t handle,
                                                          const LtPlan& plan,
                                                          const Form& form = {}) {
  const cudaDataType_t in = detail::data_type(form.dtype), out = detail::data_type(form.out_dtype);
  const bool is_int8 = in == CUDA_R_8I;
  cublasLtMatmulAlgo_t algo{};
  const cublasStatus_t status = cublasLtMatmulAlgoInit(
      handle, is_int8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F, is_int8 ? CUDA_R_32I : CUDA_R_32F,
      in, in, out, out, plan.algo_id, &algo);
  if (!detail::accepted(status, "cublasLtMatmulAlgoInit") || !detail::configure(algo, plan))
    return std::nullopt;
  return algo;
}

struct Choice {
  std::optional<cublasLtMatmulAlgo_t> algo;  // Without one, use cuBLASLt's heuristic.
  std::string reason;                        // Which row it is, or why there is none.
};

// The tuned algorithm for y[M, N] = x[M, K] w[N, K]^T on the current GPU and the loaded cuBLASLt.
// Rows of other machines are never used. Pass the result through cublasLtMatmulAlgoCheck, as a
// row serves other M than its own. This queries the device, so call it once for each shape.
inline Choice choose(const Cache& cache, cublasLtHandle_t handle, std::int64_t m, std::int64_t k,
                     std::int64_t n, const Form& form = {}) {
  const detail::Selection row =
      detail::select_plan(cache, m, k, n, detail::current_gpu(), detail::cublaslt_version(), form);
  if (!row.plan) return {std::nullopt, row.reason};
  const std::optional<cublasLtMatmulAlgo_t> algo = unchecked_algo(handle, *row.plan, form);
  return {algo, algo ? row.reason : "cuBLASLt refuses the algorithm " + row.reason};
}

}  // namespace lttune
