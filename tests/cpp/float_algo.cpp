// Prints the words of the algorithm for: CACHE M K N DTYPE OUT_DTYPE VARIANT. Needs a GPU.
#include <iostream>
#include <lttune.hpp>

int main(int count, char** arguments) {
  cublasLtHandle_t handle;
  if (count != 8 || cublasLtCreate(&handle) != CUBLAS_STATUS_SUCCESS) return 2;
  const lttune::Choice choice = lttune::choose(
      lttune::Cache::load(arguments[1]), handle, std::stoi(arguments[2]), std::stoi(arguments[3]),
      std::stoi(arguments[4]), {arguments[5], arguments[6], arguments[7]});
  if (!choice.algo) return 1;
  for (const auto word : choice.algo->data) std::cout << word << "\n";
}
