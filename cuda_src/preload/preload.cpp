// The library that `lttune run` preloads. It stands in front of cublasLtMatmul and cublasGemmEx:
//
//   matching.hpp   Is this a GEMM that lttune tunes? It reads that through descriptors.hpp.
//   choosing.hpp   Does the cache have an algorithm for it, which cuBLASLt accepts?
//   swapping.hpp   Run that one, with workspace from gpu.hpp, and count it in tally.hpp.
//
// Any other call goes on to the original. Nothing here runs before the first call.

#include "swapping.hpp"

namespace lttune::preload {
namespace {

// What the original would return if it could be asked: CUBLAS_STATUS_NOT_INITIALIZED.
constexpr Status kNoLibrary = 1;

// `Call` is the struct of the function's arguments.
template <typename Call, typename... Arguments>
Status front(const char* name, const char* version, const void* caller, Arguments... arguments) {
  const Original behind = original(name, version, caller);
  try {
    if (swapped(behind.library, Call{arguments...})) return 0;
  } catch (const std::exception& error) {
    passed(error.what());
  }
  const Function<Arguments...> function = behind.function;
  return function ? function(arguments...) : kNoLibrary;
}

}  // namespace

// A program's reference to cuBLAS carries a version, such as cublasLtMatmul@libcublasLt.so.13, and
// we define exactly those. So we know each caller's major, even with two in one process, and stay
// out of the way of any other. A single @ also hides the symbol from dlsym: a program that probes
// for cuBLAS must not find us and conclude that it is loaded.
#define LTTUNE_FRONT(major)                                                                        \
  extern "C" Status lttune_matmul_##major(                                                         \
      Handle handle, Descriptor operation, const void* alpha, const void* a, Descriptor a_layout,  \
      const void* b, Descriptor b_layout, const void* beta, const void* c, Descriptor c_layout,    \
      void* d, Descriptor d_layout, const Algo* algo, void* workspace,                             \
      std::size_t workspace_bytes, Stream stream) {                                                \
    return front<Matmul>("cublasLtMatmul", "libcublasLt.so." #major, __builtin_return_address(0),  \
                         handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, \
                         d_layout, algo, workspace, workspace_bytes, stream);                      \
  }                                                                                                \
  extern "C" Status lttune_gemm_ex_##major(                                                        \
      Handle handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,     \
      const void* a, int a_type, int a_stride, const void* b, int b_type, int b_stride,            \
      const void* beta, void* c, int c_type, int c_stride, int compute_type, int algo) {           \
    return front<GemmEx>("cublasGemmEx", "libcublas.so." #major, __builtin_return_address(0),      \
                         handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, a_stride, b, \
                         b_type, b_stride, beta, c, c_type, c_stride, compute_type, algo);         \
  }                                                                                                \
  __asm__(".symver lttune_matmul_" #major ", cublasLtMatmul@libcublasLt.so." #major);              \
  __asm__(".symver lttune_gemm_ex_" #major ", cublasGemmEx@libcublas.so." #major)

LTTUNE_FRONT(12);
LTTUNE_FRONT(13);

// The two below are for `lttune run` itself. Each text lasts until the next call.

// Why the program would be unable to read this cache, or an empty text.
extern "C" const char* lttune_cache_fault(const char* path) {
  static std::string fault;
  return (fault = load(path).fault).c_str();
}

extern "C" const char* lttune_report(const char* tally_path) {
  static std::string report;
  const Tally* counts = Tally::in_file(tally_path);
  return (report = counts ? counts->report() : "lttune: the count of calls was lost\n").c_str();
}

}  // namespace lttune::preload
