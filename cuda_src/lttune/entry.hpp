// One row of a cache, and the type of every error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace lttune {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A cuBLASLt algorithm. Each field has the width that the library demands of its attribute.
struct LtPlan {
  std::int32_t algo_id = 0;
  std::int32_t swizzle = 0;
  std::int32_t custom_option = 0;
  std::int32_t tile = 0;
  std::int32_t split_k = 1;  // -1 leaves the count to the library.
  std::int32_t reduction = 0;
  std::int32_t stages = 0;
  std::uint16_t cluster_shape = 0;
  std::uint16_t inner_shape = 0;
};

// What a GEMM computes, in the words of the cache's columns dtype, outDtype and variant.
struct Form {
  std::string dtype = "int8", out_dtype = "int32", variant = "";
};

struct Entry {
  std::int64_t m = 0, k = 0, n = 0;
  std::string op, dtype, out_dtype, variant;
  std::string gpu, cublaslt;  // Empty in Paddle's files.
  std::string role;           // "best", "paddle" or "cublaslt".
  // A row has one of these two. lttune's own kernels run only from Python.
  std::optional<LtPlan> lt_plan;
  std::string kernel;
  std::size_t workspace_bytes = 0;  // At the row's own M.
  double time_ms = 0;
  double default_time_ms = 0;  // 0 if unknown.
};

namespace detail {

inline std::string machine(const std::string& gpu, const std::string& cublaslt) {
  if (gpu.empty()) return "an unnamed GPU";
  return cublaslt.empty() ? gpu : gpu + " with cuBLASLt " + cublaslt;
}

}  // namespace detail
}  // namespace lttune
