// The cache's algorithm for a GEMM, once cuBLASLt has accepted it for the call's own descriptors.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string>

#include "../lttune/selection.hpp"
#include "gpu.hpp"
#include "matching.hpp"

namespace lttune::preload {

// Not LTTUNE_CACHE, which would also switch on lttune's own runtime in the program.
inline constexpr char kCacheVariable[] = "LTTUNE_RUN_CACHE";

struct Loaded {
  Cache cache;
  std::string fault;  // Why it is empty, if it could not be read.
};

inline Loaded load(const char* path) {
  if (!path || !*path) return {{}, std::string(kCacheVariable) + " names no cache"};
  try {
    return {Cache::load(path), ""};
  } catch (const std::exception& error) {
    return {{}, error.what()};
  }
}

struct Swap {
  std::string obstacle;  // Empty if the rest is set.
  Algo algo{};
  std::size_t workspace_bytes = 0;
  std::uint32_t alignment_bytes = 0;  // Of A, B and D.
  std::atomic<bool> has_failed{false};
};

inline Form form_of(const Gemm& gemm) {
  Form form;
  for (const auto& known : kDtypes) {
    if (known.type == gemm.dtype) form.dtype = known.name;
    if (known.type == gemm.out_dtype) form.out_dtype = known.name;
  }
  if (gemm.has_row_scales) form.variant = "row_scales";
  if (gemm.has_bias) form.variant += gemm.has_row_scales ? "_bias" : "bias";
  return form;
}

inline std::optional<Algo> make_algo(const Lt& lt, Handle handle, const Gemm& gemm,
                                     const LtPlan& plan) {
  const bool is_int8 = gemm.dtype == kInt8;
  Algo algo{};
  // An attribute that already has the value is left alone, as it was when the plan was timed.
  const auto set = [&](Config attribute, auto value) {
    decltype(value) current = 0;
    std::size_t written = 0;
    return !lt.get_algo(&algo, attribute, &current, sizeof current, &written) &&
           (current == value || !lt.set_algo(&algo, attribute, &value, sizeof value));
  };
  if (lt.init_algo(handle, is_int8 ? kCompute32I : kCompute32F, is_int8 ? kInt32 : kFloat32,
                   gemm.dtype, gemm.dtype, gemm.out_dtype, gemm.out_dtype, plan.algo_id, &algo) ||
      !set_attributes(plan, set)) {
    return std::nullopt;
  }
  return algo;
}

// AlgoCheck sees no addresses, and a kernel that meets a misaligned one ends the context.
inline std::optional<std::uint32_t> needed_alignment(const Lt& lt, Algo algo) {
  std::uint32_t most_bytes = 16;
  for (const int capability : kAlignmentCapabilities) {
    std::uint32_t bytes = 0;
    std::size_t written = 0;
    if (lt.get_capability(&algo, capability, &bytes, sizeof bytes, &written)) return std::nullopt;
    most_bytes = std::max(most_bytes, bytes);
  }
  return most_bytes;
}

// With this variable, cuBLAS picks only algorithms whose floats do not depend on M; ours are tuned
// for each M. A descriptor can ask for the same, and is then turned away as any unknown attribute
// is. The value is a number, of which zero means off. If in doubt, we take it to be on.
inline bool wants_batch_invariance() {
  const char* flags = std::getenv("CUBLAS_BATCH_INVARIANCE_FLAGS");
  if (!flags) return false;
  char* rest = nullptr;
  return std::strtoull(flags, &rest, 0) || *rest;
}

inline Swap choose(const Lt& lt, const Gpu& gpu, const Gemm& gemm, const Matmul& call) {
  static const Loaded& loaded = *new Loaded(load(std::getenv(kCacheVariable)));
  if (!loaded.fault.empty()) return {loaded.fault};
  if (gemm.dtype != kInt8 && wants_batch_invariance())
    return {"CUBLAS_BATCH_INVARIANCE_FLAGS asks for floats that do not depend on the batch"};
  if (gemm.sm_count && gemm.sm_count != gpu.sm_count)
    return {"it is meant for a part of the GPU's SMs"};

  const Form form = form_of(gemm);
  const std::string version = version_text(lt.version());
  const Selection row = select_plan(loaded.cache, gemm.m, gemm.k, gemm.n, gpu.name, version, form);
  if (!row.plan) return {row.reason};
  // The loader also takes Paddle's rows, which name no machine, if this one has none.
  const Candidates rows = layer(loaded.cache.entries(), "gemm", form.dtype, gemm.k, gemm.n);
  const auto is_local = [&](const Entry& e) { return e.gpu == gpu.name && e.cublaslt == version; };
  if (where(rows, is_local).empty()) return {"the cache does not say on which GPU it was tuned"};

  const OutsideCapture outside;
  const std::optional<Algo> algo = make_algo(lt, call.handle, gemm, *row.plan);
  const std::optional<std::uint32_t> alignment = algo ? needed_alignment(lt, *algo) : std::nullopt;
  AlgoCheck check{};
  if (!alignment || lt.check_algo(call.handle, call.operation, call.a_layout, call.b_layout,
                                  call.c_layout, call.d_layout, &*algo, &check)) {
    return {"cuBLASLt refuses the tuned algorithm for it"};
  }
  return {"", *algo, check.workspace_bytes, *alignment};
}

}  // namespace lttune::preload
