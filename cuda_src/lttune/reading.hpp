// Reading our caches and Paddle's. The counterpart of lttune/cache/reading.py and columns.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cells.hpp"
#include "entry.hpp"
#include "table.hpp"

namespace lttune::detail {

inline constexpr int kFormat = 1;
inline constexpr std::size_t kPaddleColumns = 12;  // Those that come first.
// clang-format off
inline constexpr const char* kColumns[] = {
    "M", "K", "N", "algoId", "swizzle", "customOption", "tile", "splitK_val", "reductionScheme",
    "stages", "workspaceSize", "time",
    "op", "dtype", "outDtype", "variant", "gpu", "cublasLt", "role",
    "clusterShape", "innerShape", "kernel", "params",
    "source", "tunedAt", "workspaceLimit", "weights", "search", "defaultTime", "noise",
    "checkedFor", "format"};
// clang-format on

using Positions = std::map<std::string_view, std::size_t>;

struct Row {
  Entry entry;
  std::int64_t tuned_at_us = 0;  // 0 if unknown, which is older than any other.
};

struct Contents {
  std::vector<Row> rows;  // In file order, superseded rows included.
  std::vector<std::string> warnings;
};

// A row's cells by their columns' names. `absent` stands for an empty cell or a missing column.
struct NamedCells {
  const Positions& positions;
  const Cells& cells;

  std::string text(const char* column, const char* absent = "") const {
    const auto found = positions.find(column);
    if (found == positions.end() || cells[found->second].empty()) return absent;
    return unescaped(cells[found->second]);
  }

  template <typename T>
  T whole(const char* column, std::int64_t lowest = 0, const char* absent = "") const {
    return whole_number<T>(column, text(column, absent), lowest);
  }
};

inline LtPlan parse_lt_plan(const NamedCells& row) {
  LtPlan plan;
  plan.algo_id = row.whole<std::int32_t>("algoId");
  plan.swizzle = row.whole<std::int32_t>("swizzle");
  plan.custom_option = row.whole<std::int32_t>("customOption");
  plan.tile = row.whole<std::int32_t>("tile");
  plan.split_k = row.whole<std::int32_t>("splitK_val", -1);
  plan.reduction = row.whole<std::int32_t>("reductionScheme");
  plan.stages = row.whole<std::int32_t>("stages");
  plan.cluster_shape = row.whole<std::uint16_t>("clusterShape", 0, "0");
  plan.inner_shape = row.whole<std::uint16_t>("innerShape", 0, "0");
  return plan;
}

// Cells that no Entry holds, such as `noise`, are not read.
inline Row parse_row(const NamedCells& row) {
  if (!row.text("format").empty() && row.whole<std::int32_t>("format") != kFormat) {
    throw Error("format is " + row.text("format") + ", but this lttune reads " +
                std::to_string(kFormat) + "; upgrade lttune");
  }
  Entry entry;
  entry.m = row.whole<std::int32_t>("M", 1);
  entry.k = row.whole<std::int32_t>("K", 1);
  entry.n = row.whole<std::int32_t>("N", 1);
  entry.op = lowered(row.text("op", "gemm"));
  entry.dtype = lowered(row.text("dtype", "int8"));
  entry.out_dtype = lowered(row.text("outDtype", "int32"));
  entry.variant = lowered(row.text("variant"));
  entry.gpu = row.text("gpu");
  entry.cublaslt = row.text("cublasLt");
  entry.role = lowered(row.text("role", "paddle"));
  if (entry.role != "best" && entry.role != "paddle" && entry.role != "cublaslt") {
    throw bad_cell("role", row.text("role"), ", not one of best, paddle, cublaslt");
  }
  entry.kernel = row.text("kernel");
  if (entry.kernel.empty()) entry.lt_plan = parse_lt_plan(row);
  if (lowered(entry.kernel).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") !=
      std::string::npos) {
    throw bad_cell("kernel", entry.kernel, ", not a kernel's name");
  }
  entry.workspace_bytes =
      static_cast<std::size_t>(row.whole<std::int64_t>("workspaceSize", 0, "0"));
  entry.time_ms = real_number("time", row.text("time"));
  entry.default_time_ms = real_number("defaultTime", row.text("defaultTime", "0"));
  const std::string tuned_at = row.text("tunedAt");
  return {entry, tuned_at.empty() ? 0 : moment_us("tunedAt", tuned_at)};
}

// A few numbers suffice, so that a damaged first row is reported and not taken for a title.
inline bool is_paddle_row(const Cells& cells) {
  int numbers = 0;
  for (std::size_t at = 0; at < cells.size() && at < kPaddleColumns; ++at)
    numbers += is_number(cells[at]);
  return numbers >= 4 && !is_comment(cells[0]);
}

inline bool starts_cache(const Cells& cells) {
  const auto has = [&](const char* name) {
    return std::any_of(cells.begin(), cells.end(),
                       [&](const std::string& cell) { return lowered(cell) == name; });
  };
  const bool is_wide = has("algoid") || cells.size() >= kPaddleColumns;
  return is_paddle_row(cells) || (is_wide && has("m") && has("k") && has("n"));
}

inline Contents read_paddle(Table& table) {
  Positions positions;
  for (std::size_t at = 0; at < kPaddleColumns; ++at) positions[kColumns[at]] = at;
  Contents contents;
  for (std::optional<Cells> row = table.first_row(); row; row = table.next_row(false)) {
    if (row->size() != kPaddleColumns) {
      throw Error("a file without a header has 12 cells a row, not " + std::to_string(row->size()));
    }
    contents.rows.push_back(parse_row({positions, *row}));
  }
  return contents;
}

// A header has Paddle's twelve columns, or all of ours.
inline Positions header_positions(const Cells& header) {
  Positions positions;
  for (const char* column : kColumns) {
    for (std::size_t at = 0; at < header.size(); ++at) {
      if (lowered(header[at]) == lowered(column) && !positions.emplace(column, at).second) {
        throw Error(std::string("the header has the column ") + column + " twice");
      }
    }
  }
  const std::size_t required =
      positions.size() > kPaddleColumns ? std::size(kColumns) : kPaddleColumns;
  std::string missing;
  for (std::size_t at = 0; at < required; ++at) {
    if (!positions.count(kColumns[at])) missing += std::string(", ") + kColumns[at];
  }
  if (!missing.empty()) throw Error("the header lacks " + missing.substr(2));
  return positions;
}

inline Contents read_named(Table& table, const std::string& path) {
  const Positions positions = header_positions(table.first_row());
  const bool is_ours = positions.size() > kPaddleColumns;
  std::size_t first_needed = table.first_row().size(), last_needed = 0;
  for (const auto& position : positions) {
    first_needed = std::min(first_needed, position.second);
    last_needed = std::max(last_needed, position.second);
  }
  Contents contents;
  while (const std::optional<Cells> row = table.next_row(first_needed > 0)) {
    if (row->size() > last_needed && !(is_ours && (*row)[positions.at("format")].empty())) {
      contents.rows.push_back(parse_row({positions, *row}));
    } else if (is_ours && table.ended_mid_line()) {
      contents.warnings.push_back(place(path, table.line()) +
                                  "left out the last row, which was cut short");
    } else {
      throw Error("the row is cut short: it lacks " + table.first_row()[last_needed]);
    }
  }
  return contents;
}

inline Contents read_cache(const std::string& path) {
  const std::string text = read_text(path);
  if (text.empty()) throw Error(path + " is empty");
  std::optional<Table> table = Table::find(text, path, starts_cache);
  if (!table) {
    throw Error(
        path +
        " is not a cache: it has neither lttune's header nor rows of Paddle's twelve numbers");
  }
  try {
    return is_paddle_row(table->first_row()) ? read_paddle(*table) : read_named(*table, path);
  } catch (const Error& error) {
    throw Error(place(path, table->line()) + error.what());
  }
}

}  // namespace lttune::detail
