// Running a call with the cache's algorithm in place of its own.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <variant>

#include "choosing.hpp"
#include "tally.hpp"

namespace lttune::preload {

inline constexpr std::uintptr_t kWorkspaceAlignmentBytes = 256;

inline bool passed(std::string_view reason) {
  if (Tally* counts = tally()) counts->count_pass(reason);
  return false;
}

inline bool is_aligned(const void* address, std::uintptr_t bytes) {
  return address && reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

// All that we keep of one copy of cuBLASLt. It is one struct because each call looks it up.
struct KnownLt : Lt {
  Matcher matcher{*this};
  explicit KnownLt(Library library) : Lt{library} {}
};

// True if the product was enqueued. If not, the reason is counted, and the call must go on as it
// is.
inline bool swapped(const KnownLt& lt, const Matmul& call) {
  const auto match = lt.matcher.match(call);
  if (const Reason* reason = std::get_if<Reason>(&match)) return passed(*reason);
  const Gemm& gemm = std::get<Gemm>(match);

  const std::shared_ptr<Gpu> gpu = current_gpu();
  if (!gpu) return passed("its thread had no CUDA context yet");
  const auto key = std::tuple(gemm.key(), gpu->context, lt.handle);
  const std::shared_ptr<Swap> swap = memoized(key, [&] { return choose(lt, *gpu, gemm, call); });
  if (!swap->obstacle.empty()) return passed(swap->obstacle);
  constexpr Reason kFailed = "the tuned algorithm returned an error";
  if (swap->has_failed) return passed(kFailed);
  for (const void* matrix : {call.a, call.b, static_cast<const void*>(call.d)}) {
    if (!is_aligned(matrix, swap->alignment_bytes)) {
      return passed("a matrix is not aligned as the tuned algorithm needs");
    }
  }

  void* workspace = swap->workspace_bytes ? call.workspace : nullptr;
  std::optional<Loan> loan;
  if (swap->workspace_bytes && (call.workspace_bytes < swap->workspace_bytes ||
                                !is_aligned(workspace, kWorkspaceAlignmentBytes))) {
    workspace = loan.emplace(*gpu, call.stream, swap->workspace_bytes).address();
    if (!workspace) return passed("there was no memory to lend as its workspace");
  }

  // Beta is zero, so C is never read, and D may stand in for it as it did when the plan was
  // checked. For the same reason the call can be made again if this one fails halfway.
  if (lt.matmul(call.handle, call.operation, call.alpha, call.a, call.a_layout, call.b,
                call.b_layout, call.beta, call.d, call.d_layout, call.d, call.d_layout, &swap->algo,
                workspace, swap->workspace_bytes, call.stream)) {
    swap->has_failed = true;
    return passed(kFailed);
  }
  if (Tally* counts = tally()) counts->count_swap();
  return true;
}

inline bool swapped(Library library, const Matmul& call) {
  return swapped(*functions_of<KnownLt>(library), call);
}

// cublasGemmEx reaches cuBLASLt by a private door, so we restate its call as a cublasLtMatmul.
// libcublas depends on libcublasLt, and its handles serve as cuBLASLt's.
inline bool swapped(Library library, const GemmEx& call) {
  const std::shared_ptr<Blas> blas = functions_of<Blas>(library);
  const std::shared_ptr<KnownLt> lt = functions_of<KnownLt>(library);
  Stream stream = nullptr;
  int pointer_mode = 0, math_mode = 0, sm_count = 0;
  if (!call.handle || blas->get_stream(call.handle, &stream) ||
      blas->get_pointer_mode(call.handle, &pointer_mode) ||
      blas->get_math_mode(call.handle, &math_mode) ||
      blas->get_sm_count_target(call.handle, &sm_count)) {
    return passed(kUnreadable);
  }
  if ((math_mode & kMathModeMask) == kPedanticMath) return passed("it asks for pedantic math");
  if (call.algo != kDefaultGemm && call.algo != kDefaultTensorGemm) {
    return passed("it asks cublasGemmEx for a certain algorithm");
  }

  // A program has only a few of these, and nothing changes one, so its threads share them.
  const auto key = std::tuple(library.handle, call.compute_type, call.transpose_a, call.transpose_b,
                              pointer_mode, sm_count);
  const std::shared_ptr<OwnDescriptor> operation = memoized(key, [&] {
    const int scale_type = call.compute_type == kCompute32I ? kInt32 : kFloat32;
    OwnDescriptor made = new_operation(*lt, call.compute_type, scale_type);
    const auto set = [&](OperationAttribute attribute, int value) {
      return lt->set_operation(made.get(), attribute, &value, sizeof value);
    };
    if (!made || set(kTransposeA, call.transpose_a) || set(kTransposeB, call.transpose_b) ||
        set(kPointerMode, pointer_mode) || set(kSmCountTarget, sm_count)) {
      made.reset();
    }
    return made;
  });
  // A and B are described as in the layout TN. Any other is turned away by its transposes.
  const OwnDescriptor a = new_layout(*lt, call.a_type, call.k, call.m, call.a_stride);
  const OwnDescriptor b = new_layout(*lt, call.b_type, call.k, call.n, call.b_stride);
  const OwnDescriptor c = new_layout(*lt, call.c_type, call.m, call.n, call.c_stride);
  return swapped(*lt,
                 Matmul{call.handle, operation->get(), call.alpha, call.a, a.get(), call.b, b.get(),
                        call.beta, call.c, c.get(), call.c, c.get(), nullptr, nullptr, 0, stream});
}

}  // namespace lttune::preload
