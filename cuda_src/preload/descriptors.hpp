// cuBLASLt's descriptors: making them, and reading them. Their size and their attributes differ
// between releases, so only the library allocates one, and it is asked which attributes there are.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "libraries.hpp"

namespace lttune::preload {

// Null if the library refused to make it.
using OwnDescriptor = std::unique_ptr<void, Function<Descriptor>>;

inline OwnDescriptor new_operation(const Lt& lt, int compute_type, int scale_type) {
  Descriptor made = nullptr;
  const Status status = lt.create_operation(&made, compute_type, scale_type);
  return {status ? nullptr : made, lt.destroy_operation};
}

inline OwnDescriptor new_layout(const Lt& lt, int dtype, int rows, int columns, int stride) {
  Descriptor made = nullptr;
  const Status status = lt.create_layout(&made, dtype, rows, columns, stride);
  return {status ? nullptr : made, lt.destroy_layout};
}

// Every attribute that this release has for one kind of descriptor, and its default. So one that is
// newer than this file is still seen to be set.
class Attributes {
 public:
  static constexpr int kCount = 64;
  using Values = std::array<std::int64_t, kCount>;

  Attributes(Lt::Get get, const OwnDescriptor& fresh, std::initializer_list<int> unread = {})
      : get_(get) {
    for (int id = 0; fresh && id < kCount; ++id) {
      std::size_t bytes = 0;
      if (std::count(unread.begin(), unread.end(), id)) continue;
      if (get(fresh.get(), id, nullptr, 0, &bytes) == 0) known_.push_back({id, bytes});
    }
    const std::optional<Values> defaults = read(fresh.get());
    if (!defaults) throw Error("this cuBLASLt's descriptors are too new to read");
    defaults_ = *defaults;
  }

  std::optional<Values> read(Descriptor descriptor) const {
    if (!descriptor) return std::nullopt;
    Values values{};
    for (const auto& [id, bytes] : known_) {
      std::int64_t value = 0;
      std::size_t written = 0;
      if (bytes > sizeof value || get_(descriptor, id, &value, bytes, &written))
        return std::nullopt;
      values[id] = bytes == sizeof(std::int32_t) ? static_cast<std::int32_t>(value) : value;
    }
    return values;
  }

  bool are_defaults_but(const Values& values, std::initializer_list<int> understood) const {
    return std::all_of(known_.begin(), known_.end(), [&](const auto& attribute) {
      const int id = attribute.first;
      return values[id] == defaults_[id] || std::count(understood.begin(), understood.end(), id);
    });
  }

 private:
  Lt::Get get_;
  std::vector<std::pair<int, std::size_t>> known_;  // Each id, and the size of its value.
  Values defaults_;
};

}  // namespace lttune::preload
