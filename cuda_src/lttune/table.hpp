// CSV files as people and spreadsheets save them. The counterpart of lttune/core/table.py.
#pragma once

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "cells.hpp"

namespace lttune::detail {

using Cells = std::vector<std::string>;

inline constexpr const char* kBadQuotes =
    "a quoted cell does not end at a closing quote; check the quotes";

inline std::string place(const std::string& path, std::size_t line) {
  return path + ", line " + std::to_string(line) + ": ";
}

// Also refuses NUL, which marks UTF-16 and binary files.
inline bool is_utf8_text(std::string_view text) {
  int owed = 0;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool continues = (byte & 0xC0) == 0x80;
    if (byte == 0 || byte > 0xF4 || continues != (owed > 0)) return false;
    owed = continues ? owed - 1 : (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
  }
  return owed == 0;
}

// The file's text without a byte-order mark, and with \n for every kind of line break.
inline std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  char chunk[4096], previous = 0;
  while (file.read(chunk, sizeof chunk) || file.gcount()) {
    for (const char c : std::string_view(chunk, static_cast<std::size_t>(file.gcount()))) {
      if (c != '\n' || previous != '\r') text += c == '\r' ? '\n' : c;
      previous = c;
    }
  }
  if (!file.eof()) {
    const std::string cause = std::generic_category().message(errno);
    throw Error("cannot read " + path + ": " + cause);
  }
  if (text.compare(0, 2, "\x1F\x8B") == 0) throw Error(path + " is compressed; gunzip it first");
  if (!is_utf8_text(text)) throw Error(path + " is not UTF-8 text; save it as CSV UTF-8");
  return text.compare(0, 3, "\xEF\xBB\xBF") == 0 ? text.substr(3) : text;
}

// Takes one row, with its line break, off `text`. Returns nothing if its quotes do not pair up.
inline std::optional<Cells> take_row(std::string_view& text, char delimiter) {
  const char enders[] = {delimiter, '\n', 0};
  Scanner scanner{text};
  Cells cells;
  do {
    std::string cell;
    while (scanner.take(" ")) continue;
    const bool quoted = scanner.take("\"") != 0;
    for (bool open = quoted; open;) {
      const std::size_t quote = scanner.rest.find('"');
      if (quote == text.npos) return std::nullopt;
      cell += scanner.rest.substr(0, quote);
      scanner.rest.remove_prefix(quote + 1);
      open = scanner.take("\"") != 0;
      if (open) cell += '"';
    }
    const std::string_view bare = scanner.rest.substr(0, scanner.rest.find_first_of(enders));
    if (quoted && !trimmed(bare).empty()) return std::nullopt;
    scanner.rest.remove_prefix(bare.size());
    cells.emplace_back(trimmed(quoted ? std::string_view(cell) : bare));
  } while (scanner.take(enders) == delimiter);
  text = scanner.rest;
  return cells;
}

inline Cells without_quotes(std::string_view line, char delimiter) {
  std::string bare(line);
  bare.erase(std::remove(bare.begin(), bare.end(), '"'), bare.end());
  std::string_view unread = bare;
  return *take_row(unread, delimiter);
}

// A spreadsheet's #N/A or #REF! is a damaged value, and no comment.
inline bool is_comment(const std::string& first_cell) {
  if (first_cell.empty() || first_cell[0] != '#') return false;
  const std::string word = lowered(first_cell.substr(1));
  for (const std::string damage : {"div/0", "name", "null", "num", "ref", "spill", "value"}) {
    if (word == damage + "!" || word == damage + "?") return false;
  }
  return word != "n/a";
}

// The rows of a text, which must outlive the table, from the first that its reader recognises.
class Table {
 public:
  static std::optional<Table> find(std::string_view text, const std::string& path,
                                   bool (*starts_table)(const Cells&)) {
    constexpr std::size_t max_preamble_lines = 50;
    for (std::size_t line = 1; line <= max_preamble_lines && !text.empty(); ++line) {
      const std::string_view candidate = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(candidate.size() + 1, text.size()));
      for (const char delimiter : {',', ';', '\t', '|'}) {
        std::string_view unread = candidate;
        const std::optional<Cells> cells = take_row(unread, delimiter);
        if (cells && starts_table(*cells)) return Table(*cells, text, delimiter, line);
        // A stray quote must not make a title of the first row.
        if (!cells && starts_table(without_quotes(candidate, delimiter))) {
          throw Error(place(path, line) + kBadQuotes);
        }
      }
    }
    return std::nullopt;
  }

  const Cells& first_row() const { return first_row_; }

  // Where the current row starts.
  std::size_t line() const { return line_; }

  // Whether the file ends in the current row, with no line break.
  bool ended_mid_line() const { return ended_mid_line_; }

  // The next row that is not blank, a comment or a repeat of the first. It may be short.
  // If the first column holds free text, a full row that starts with # is no comment.
  std::optional<Cells> next_row(bool starts_with_text) {
    while (!rest_.empty()) {
      line_ = next_line_;
      const std::string_view before = rest_;
      std::optional<Cells> row = take_row(rest_, delimiter_);
      if (!row) throw Error(kBadQuotes);
      const std::string_view taken = before.substr(0, before.size() - rest_.size());
      next_line_ += static_cast<std::size_t>(std::count(taken.begin(), taken.end(), '\n'));
      ended_mid_line_ = taken.back() != '\n';

      const std::size_t width = first_row_.size(), filled = filled_width(*row);
      if (!filled || (is_comment((*row)[0]) && !(starts_with_text && row->size() >= width)))
        continue;
      if (filled > width) {
        throw Error("the row has " + std::to_string(row->size()) + " cells, but the table " +
                    std::to_string(width) + " columns");
      }
      row->resize(std::min(row->size(), width));
      if (*row != first_row_) return row;
    }
    return std::nullopt;
  }

 private:
  Table(const Cells& first_row, std::string_view rest, char delimiter, std::size_t line)
      : first_row_(first_row),
        rest_(rest),
        delimiter_(delimiter),
        line_(line),
        next_line_(line + 1) {
    first_row_.resize(filled_width(first_row_));
  }

  static std::size_t filled_width(const Cells& cells) {
    std::size_t width = cells.size();
    while (width && cells[width - 1].empty()) --width;
    return width;
  }

  Cells first_row_;
  std::string_view rest_;
  char delimiter_;
  std::size_t line_, next_line_;
  bool ended_mid_line_ = false;
};

}  // namespace lttune::detail
