// The row that a running program gets: one tuned on its own GPU and cuBLASLt version.
// The counterpart of lttune/cache/selection.py and lttune/runtime/choice.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "cache.hpp"

namespace lttune::detail {

// Far from its M, a row says nothing: a plan for 64 tokens can be many times too slow at 4096, and
// the other way round. Up to a few tokens, all M are alike.
inline constexpr std::int64_t kMaxMFactor = 2, kFewTokens = 8;

struct Selection {
  std::optional<LtPlan> plan;
  std::string reason;
};

inline Selection select_plan(const Cache& cache, std::int64_t m, std::int64_t k, std::int64_t n,
                             const std::string& gpu, const std::string& cublaslt,
                             const Form& form = {}) {
  const Candidates all = layer(cache.entries(), "gemm", form.dtype, k, n);
  if (all.empty()) return {std::nullopt, "the cache has no gemm row for this K and N"};
  const Candidates rows = where(all, [&](const Entry& e) {
    // Only our kernels heed constant_weights.
    const std::string constant =
        "constant_weights" + std::string(!form.variant.empty(), '_') + form.variant;
    const bool same_variant = e.variant == form.variant || e.variant == constant;
    return form.dtype == "int8" || (e.out_dtype == form.out_dtype && same_variant);
  });
  if (rows.empty())
    return {std::nullopt, "the cache's rows are of another output dtype or variant"};

  const auto kinship = [&](const Entry& e) {
    return std::make_tuple(e.gpu == gpu, e.gpu.empty(), e.cublaslt == cublaslt, e.cublaslt, e.gpu);
  };
  auto nearest = kinship(*rows[0]);
  for (const Entry* row : rows) nearest = std::max(nearest, kinship(*row));
  const Candidates local = where(rows, [&](const Entry& e) { return kinship(e) == nearest; });
  const Candidates near = where(local, [&](const Entry& e) {
    return m <= kMaxMFactor * e.m && e.m <= std::max(kMaxMFactor * m, kFewTokens);
  });
  // Where the best row may be one of our kernels, another holds the best algorithm.
  const Candidates own = where(near, [](const Entry& e) { return e.role == "cublaslt"; });
  const Entry entry = *closest(!own.empty()    ? own
                               : !near.empty() ? near
                                               : local,
                               m, form.out_dtype);

  // Paddle's rows name no machine, and our kernels do not depend on cuBLASLt.
  const bool same_version = !entry.lt_plan || entry.cublaslt == cublaslt;
  if (!entry.gpu.empty() && (entry.gpu != gpu || !same_version)) {
    return {std::nullopt, "the cache was tuned on " + machine(entry.gpu, entry.cublaslt) +
                              ", but this is " + machine(gpu, cublaslt) +
                              "; run `lttune tune` here"};
  }
  if (m > kMaxMFactor * entry.m) {
    return {std::nullopt, "the cache is tuned only up to M=" + std::to_string(entry.m)};
  }
  if (near.empty()) {
    return {std::nullopt,
            "the cache has no row near this M; the next is M=" + std::to_string(entry.m)};
  }
  if (!entry.lt_plan) {
    return {std::nullopt,
            "the row is for lttune's " + entry.kernel + " kernel, which runs only from Python"};
  }
  const std::string tuned = "tuned at M=" + std::to_string(entry.m);
  // A row that kept its own M's default is no reason to leave this M's.
  if (entry.time_ms > 0 && entry.default_time_ms == entry.time_ms && entry.m != m)
    return {std::nullopt, "the nearest row was " + tuned + ", where the default won"};
  return {entry.lt_plan, tuned};
}

}  // namespace lttune::detail
