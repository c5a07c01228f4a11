// NVIDIA's libraries, as the program loaded them. We link none and load none: a handle or a
// descriptor means something only to the copy that made it.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <string>
#include <utility>
#include <vector>

#include "abi.hpp"
#include "memo.hpp"

namespace lttune::preload {

template <typename... Arguments>
using Function = Status (*)(Arguments...);

// A loaded library and those that it depends on. Its handle is never closed, so it stays loaded.
struct Library {
  void* handle;

  // Stands for a function of whatever type it is assigned to.
  struct Address {
    void* address;
    template <typename F>
    operator F*() const {
      return reinterpret_cast<F*>(address);
    }
  };

  Address find(const char* name) const {
    if (void* address = handle ? dlsym(handle, name) : nullptr) return {address};
    throw Error(std::string("the program's CUDA libraries lack ") + name);
  }
};

struct Lt : Library {
  using Get = Function<Descriptor, int, void*, std::size_t, std::size_t*>;
  using Set = Function<Descriptor, int, const void*, std::size_t>;

  std::size_t (*version)() = find("cublasLtGetVersion");
  Function<Descriptor*, int, int> create_operation = find("cublasLtMatmulDescCreate");
  Function<Descriptor> destroy_operation = find("cublasLtMatmulDescDestroy");
  Get get_operation = find("cublasLtMatmulDescGetAttribute");
  Set set_operation = find("cublasLtMatmulDescSetAttribute");
  Function<Descriptor*, int, std::uint64_t, std::uint64_t, std::int64_t> create_layout =
      find("cublasLtMatrixLayoutCreate");
  Function<Descriptor> destroy_layout = find("cublasLtMatrixLayoutDestroy");
  Get get_layout = find("cublasLtMatrixLayoutGetAttribute");
  Function<Handle, int, int, int, int, int, int, int, Algo*> init_algo =
      find("cublasLtMatmulAlgoInit");
  Get get_algo = find("cublasLtMatmulAlgoConfigGetAttribute");
  Set set_algo = find("cublasLtMatmulAlgoConfigSetAttribute");
  Get get_capability = find("cublasLtMatmulAlgoCapGetAttribute");
  Function<Handle, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor, const Algo*,
           AlgoCheck*>
      check_algo = find("cublasLtMatmulAlgoCheck");
  Function<Handle, Descriptor, const void*, const void*, Descriptor, const void*, Descriptor,
           const void*, const void*, Descriptor, void*, Descriptor, const Algo*, void*, std::size_t,
           Stream>
      matmul = find("cublasLtMatmul");
};

struct Blas : Library {
  Function<Handle, Stream*> get_stream = find("cublasGetStream_v2");
  Function<Handle, int*> get_pointer_mode = find("cublasGetPointerMode_v2");
  Function<Handle, int*> get_math_mode = find("cublasGetMathMode");
  Function<Handle, int*> get_sm_count_target = find("cublasGetSmCountTarget");
};

struct Driver : Library {
  Function<void*, unsigned long long*> context_id = find("cuCtxGetId");
  Function<int*> current_device = find("cuCtxGetDevice");
  Function<char*, int, int> device_name = find("cuDeviceGetName");
  Function<int*, int, int> device_attribute = find("cuDeviceGetAttribute");
  Function<Stream, unsigned long long*> stream_id = find("cuStreamGetId");
  Function<Stream, int*, std::uint64_t*, void*, void*, void*> capture_info =
      find("cuStreamGetCaptureInfo_v2");
  Function<int*> exchange_capture_mode = find("cuThreadExchangeStreamCaptureMode");
  Function<void**, std::size_t> allocate = find("cuMemAlloc_v2");
};

inline void* if_loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

// Whoever has a cuBLAS handle has loaded the driver.
inline const Driver& driver() {
  static const Driver loaded = [] {
    if (void* handle = if_loaded("libcuda.so.1")) return Driver{{handle}};
    throw Error("the program has not loaded the NVIDIA driver");
  }();
  return loaded;
}

// The file that holds an address, or an empty name.
inline std::string file_at(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

inline std::vector<std::string> loaded_files() {
  std::vector<std::string> files;
  const auto note = [](dl_phdr_info* info, std::size_t, void* list) {
    static_cast<std::vector<std::string>*>(list)->push_back(info->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &files);
  return files;
}

// What the code at `caller` would have called without us. Like the dynamic loader, this looks among
// the global libraries and then the caller's own, where PyTorch has its copy. After a tail call
// `caller` is someone else's code, so all the others come last.
inline void* find_original(const char* name, const char* version, const void* caller) {
  if (void* global = dlvsym(RTLD_NEXT, name, version)) return global;
  std::vector<std::string> files = loaded_files();
  files.insert(files.begin(), file_at(caller));
  const std::string ours = file_at(reinterpret_cast<void*>(&find_original));
  for (const std::string& file : files) {
    void* handle = if_loaded(file.c_str());
    if (!handle) continue;
    void* found = dlvsym(handle, name, version);
    dlclose(handle);
    if (found && file_at(found) != ours) return found;
  }
  return nullptr;
}

// A function that we stand in front of, and the library that has it.
struct Original {
  Library::Address function;
  Library library;
};

inline Original original(const char* name, const char* version, const void* caller) {
  return *memoized(std::pair<const void*, const void*>(caller, version), [&] {
    void* function = find_original(name, version, caller);
    return Original{{function}, {if_loaded(file_at(function).c_str())}};
  });
}

// The functions of a library, as an Lt or a Blas.
template <typename Functions>
std::shared_ptr<Functions> functions_of(Library library) {
  return memoized(library.handle, [&] { return Functions{library}; });
}

}  // namespace lttune::preload
