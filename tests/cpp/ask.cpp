// ask CACHE: answers each line of the standard input, whose fields are separated by tabs.
//
//   entries
//   lookup M K N [FILTER VALUE]...
//   select M K N GPU CUBLASLT DTYPE OUT_DTYPE [VARIANT]
//
// It is built without CUDA's headers and libraries.

#include <iostream>
#include <locale>
#include <lttune/cache.hpp>
#include <lttune/selection.hpp>
#include <sstream>
#include <string>
#include <vector>

namespace {

// A host program may have set any locale.
struct GermanNumbers : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

template <typename... Fields>
void print(const Fields&... fields) {
  ((std::cout << fields << '\t'), ...);
}

void print_plan(const lttune::LtPlan& p) {
  print(p.algo_id, p.swizzle, p.custom_option, p.tile, p.split_k, p.reduction, p.stages,
        p.cluster_shape, p.inner_shape);
}

void print_entry(const lttune::Entry& e) {
  print(e.m, e.k, e.n, e.op, e.dtype, e.out_dtype, e.variant, e.gpu, e.cublaslt, e.role);
  print(e.workspace_bytes, e.time_ms, e.default_time_ms, e.kernel);
  if (e.lt_plan) print_plan(*e.lt_plan);
}

void answer(const lttune::Cache& cache, const std::vector<std::string>& words) {
  const long m = std::stol(words[1]), k = std::stol(words[2]), n = std::stol(words[3]);
  if (words[0] == "select") {
    const lttune::Form form{words[6], words[7], words.size() > 8 ? words[8] : ""};
    const auto selection = lttune::detail::select_plan(cache, m, k, n, words[4], words[5], form);
    print(selection.reason);
    if (selection.plan) print_plan(*selection.plan);
    return;
  }
  lttune::Filters filters;
  for (std::size_t at = 4; at < words.size(); at += 2) {
    if (words[at] == "dtype") filters.dtype = words[at + 1];
    if (words[at] == "op") filters.op = words[at + 1];
    if (words[at] == "out_dtype") filters.out_dtype = words[at + 1];
    if (words[at] == "variant") filters.variant = words[at + 1];
    if (words[at] == "gpu") filters.gpu = words[at + 1];
    if (words[at] == "cublaslt") filters.cublaslt = words[at + 1];
  }
  try {
    if (const auto entry = cache.lookup(m, k, n, filters)) print_entry(*entry);
  } catch (const lttune::Error& error) {
    print(error.what());
  }
}

}  // namespace

int main(int, char** argv) try {
  std::locale::global(std::locale(std::locale::classic(), new GermanNumbers));
  std::cout.precision(17);
  const lttune::Cache cache = lttune::Cache::load(argv[1]);
  for (const std::string& warning : cache.warnings()) std::cerr << warning << '\n';
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "entries") {
      for (const lttune::Entry& entry : cache.entries()) {
        print_entry(entry);
        std::cout << '\n';
      }
      continue;
    }
    std::vector<std::string> words;
    std::istringstream fields(line);
    for (std::string word; std::getline(fields, word, '\t');) words.push_back(word);
    answer(cache, words);
    std::cout << '\n';
  }
} catch (const lttune::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
