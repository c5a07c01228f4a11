// A cache in memory, and the rule that picks a row. Needs nothing of CUDA.
// The counterpart of lttune/cache/lookup.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "entry.hpp"
#include "reading.hpp"

namespace lttune {

struct Filters {
  std::string dtype = "int8";
  std::string op = "gemm";
  std::optional<std::string> out_dtype;
  std::optional<std::string> gpu;  // A GPU's name or, if no row has that name, a part of one.
  std::optional<std::string> cublaslt;
  std::optional<std::string> variant;
};

namespace detail {

using Candidates = std::vector<const Entry*>;

// Starts with the layer, so that sorting by it brings each layer's rows together.
inline auto key(const Entry& e) {
  return std::tie(e.op, e.dtype, e.k, e.n, e.m, e.out_dtype, e.variant, e.role, e.gpu, e.cublaslt);
}

// One entry for each key, sorted: the one tuned last or, where the times tie, written last.
inline std::vector<Entry> newest(std::vector<Row> rows) {
  std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) {
    return key(a.entry) == key(b.entry) ? a.tuned_at_us < b.tuned_at_us
                                        : key(a.entry) < key(b.entry);
  });
  std::vector<Entry> kept;
  for (Row& row : rows) {
    if (!kept.empty() && key(kept.back()) == key(row.entry)) kept.pop_back();
    kept.push_back(std::move(row.entry));
  }
  return kept;
}

inline Candidates layer(const std::vector<Entry>& sorted, const std::string& op,
                        const std::string& dtype, std::int64_t k, std::int64_t n) {
  const auto layer_of = [](const Entry& e) { return std::tie(e.op, e.dtype, e.k, e.n); };
  const auto wanted = std::tie(op, dtype, k, n);
  auto at = std::partition_point(sorted.begin(), sorted.end(),
                                 [&](const Entry& e) { return layer_of(e) < wanted; });
  Candidates found;
  for (; at != sorted.end() && layer_of(*at) == wanted; ++at) found.push_back(&*at);
  return found;
}

template <typename Predicate>
Candidates where(const Candidates& entries, Predicate fits) {
  Candidates kept;
  for (const Entry* entry : entries) {
    if (fits(*entry)) kept.push_back(entry);
  }
  return kept;
}

// The entries of the one machine that the filters leave.
inline Candidates on_machine(const Candidates& entries, const Filters& filters) {
  Candidates kept = where(entries, [&](const Entry& e) {
    return !filters.cublaslt || e.cublaslt == *filters.cublaslt;
  });
  if (filters.gpu) {
    const std::string part = lowered(*filters.gpu);
    const auto has_part = [&](const Entry& e) { return lowered(e.gpu).find(part) != part.npos; };
    const Candidates named = where(kept, [&](const Entry& e) { return e.gpu == *filters.gpu; });
    kept = named.empty() ? where(kept, has_part) : named;
  }
  std::set<std::string> machines;
  for (const Entry* entry : kept) machines.insert(machine(entry->gpu, entry->cublaslt));
  if (machines.size() > 1) {
    std::string listed;
    for (const std::string& name : machines) listed += "; " + name;
    throw Error("rows of several machines fit: " + listed.substr(2) +
                ". Choose one with gpu and cublaslt in lttune::Filters");
  }
  return kept;
}

// Picks among the rows of one layer and machine. The role counts first, by its name, then the asked
// output dtype, then the plain variant; then the smallest M at or above `m`, else the largest.
inline std::optional<Entry> closest(const Candidates& entries, std::int64_t m,
                                    const std::string& out_dtype) {
  const auto distance = [&](const Entry* e) {
    const bool below = e->m < m;
    return std::make_tuple(std::string_view(e->role), e->out_dtype != out_dtype,
                           !e->variant.empty(), std::string_view(e->out_dtype),
                           std::string_view(e->variant), below, below ? -e->m : e->m);
  };
  if (entries.empty()) return std::nullopt;
  return **std::min_element(entries.begin(), entries.end(), [&](const Entry* a, const Entry* b) {
    return distance(a) < distance(b);
  });
}

}  // namespace detail

// Tuned plans. A cache never changes once loaded, so threads may share one.
class Cache {
 public:
  // Reads one of our caches, or Paddle's. Throws Error, naming the file, the line and the cause.
  static Cache load(const std::string& path) {
    detail::Contents contents = detail::read_cache(path);
    Cache cache;
    cache.entries_ = detail::newest(std::move(contents.rows));
    cache.warnings_ = std::move(contents.warnings);
    return cache;
  }

  // The row with the smallest tuned M at or above `m`, else the largest; nothing if (K, N) was not
  // tuned. Throws Error if rows of several machines fit. The row may be of any machine: to run
  // one, use lttune::choose.
  std::optional<Entry> lookup(std::int64_t m, std::int64_t k, std::int64_t n,
                              const Filters& filters = {}) const {
    const detail::Candidates rows = detail::where(
        detail::layer(entries_, filters.op, filters.dtype, k, n), [&](const Entry& e) {
          return e.out_dtype == filters.out_dtype.value_or(e.out_dtype) &&
                 e.variant == filters.variant.value_or(e.variant);
        });
    return detail::closest(detail::on_machine(rows, filters), m,
                           filters.out_dtype.value_or("bfloat16"));
  }

  // Every row that a newer one has not replaced, in no promised order.
  const std::vector<Entry>& entries() const { return entries_; }

  // What loading passed over, such as a last row that a crash cut short.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  std::vector<Entry> entries_;
  std::vector<std::string> warnings_;
};

}  // namespace lttune
