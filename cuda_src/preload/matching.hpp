// Whether a call is one that lttune tunes, read from its descriptors. Needs no GPU.
// The counterpart of lttune/workloads/calls.py, which asks the same of a log.
#pragma once

#include <cstring>
#include <tuple>
#include <variant>

#include "descriptors.hpp"

namespace lttune::preload {

// Why a call goes on untouched, in words for the report.
using Reason = const char*;
inline constexpr Reason kUnreadable = "its arguments cannot be read";

// y[M, N] = x[M, K] w[N, K]^T, with all that cuBLASLt's choice of kernel can depend on.
struct Gemm {
  std::int64_t m, k, n;
  int dtype, out_dtype, bias_dtype;
  bool has_bias, has_row_scales, has_w_scale, has_x_scale;
  int sm_count;  // How many SMs it is meant for; zero for all.

  auto key() const {
    return std::tuple(m, k, n, dtype, out_dtype, bias_dtype, has_bias, has_row_scales, has_w_scale,
                      has_x_scale, sm_count);
  }
};

class Matcher {
 public:
  explicit Matcher(const Lt& lt)
      : operation_(lt.get_operation, new_operation(lt, kCompute32F, kFloat32)),
        layout_(lt.get_layout, new_layout(lt, kFloat32, 1, 1, 1), kGroupedAttributes) {}

  std::variant<Gemm, Reason> match(const Matmul& call) const {
    const auto operation = operation_.read(call.operation);
    const auto a = layout_.read(call.a_layout), b = layout_.read(call.b_layout);
    const auto d = layout_.read(call.d_layout);
    const auto c = call.c_layout == call.d_layout ? d : layout_.read(call.c_layout);
    if (!operation || !a || !b || !c || !d || !call.alpha || !call.beta) {
      return kUnreadable;
    }
    const Values& set = *operation;
    const Gemm gemm{(*b)[kColumns],
                    (*a)[kRows],
                    (*a)[kColumns],
                    static_cast<int>((*a)[kType]),
                    static_cast<int>((*d)[kType]),
                    static_cast<int>(set[kBiasType]),
                    set[kEpilogue] == kBiasEpilogue,
                    set[kAScaleMode] == kRowScales,
                    set[kAScalePointer] != 0,
                    set[kBScalePointer] != 0,
                    static_cast<int>(set[kSmCountTarget])};
    if (!has_tuned_dtypes(gemm) || (*b)[kType] != gemm.dtype) return "its dtypes are not tuned";
    if (set[kTransposeA] != kTransposed || set[kTransposeB] != kNotTransposed) {
      return "its layout is not TN, which is x [M, K] and w [N, K]";
    }
    if (Reason reason = layout_obstacle(*a, gemm.k, gemm.n)) return reason;
    if (Reason reason = layout_obstacle(*b, gemm.k, gemm.m)) return reason;
    if (Reason reason = layout_obstacle(*d, gemm.n, gemm.m)) return reason;
    if (*c != *d) return "its C and D are described differently";
    if (Reason reason = operation_obstacle(set, gemm)) return reason;
    if (Reason reason = term_obstacle(set, gemm)) return reason;
    // Only now is it known that the two are on the host, and of which type.
    const bool is_plain =
        gemm.dtype == kInt8 ? is_plain_product<std::int32_t>(call) : is_plain_product<float>(call);
    if (!is_plain) return "its alpha is not 1, or its beta not 0";
    return gemm;
  }

 private:
  using Values = Attributes::Values;
  // cuBLASLt names no alignment for scales and bias; its kernels load them 16 bytes at a time.
  static constexpr int kTermAlignmentBytes = 16;

  static bool has_tuned_dtypes(const Gemm& gemm) {
    const auto is_half = [](int dtype) { return dtype == kBfloat16 || dtype == kFloat16; };
    if (gemm.dtype == kInt8) return gemm.out_dtype == kInt32;
    if (gemm.dtype == kFp8) return is_half(gemm.out_dtype) || gemm.out_dtype == kFloat32;
    return is_half(gemm.dtype) && (gemm.out_dtype == gemm.dtype || gemm.out_dtype == kFloat32);
  }

  Reason layout_obstacle(const Values& matrix, std::int64_t rows, std::int64_t columns) const {
    if (matrix[kBatchCount] != 1) return "it is batched";
    if (!layout_.are_defaults_but(matrix,
                                  {kType, kRows, kColumns, kLeadingDimension, kBatchStride})) {
      return "a matrix is not in plain column order";
    }
    if (matrix[kRows] != rows || matrix[kColumns] != columns || rows < 1 || columns < 1) {
      return "its matrices are empty, or do not fit each other";
    }
    return matrix[kLeadingDimension] != rows ? "a leading dimension is padded" : nullptr;
  }

  Reason operation_obstacle(const Values& set, const Gemm& gemm) const {
    const bool is_int8 = gemm.dtype == kInt8;
    if (set[kComputeType] != (is_int8 ? kCompute32I : kCompute32F) ||
        set[kScaleType] != (is_int8 ? kInt32 : kFloat32)) {
      return "its compute type is not plain int32 or float32";
    }
    if (set[kFastAccumulation]) return "it asks for fast accumulation";
    if (set[kPointerMode] != kHostPointers) return "its alpha and beta are on the GPU";
    if (set[kEpilogue] != kNoEpilogue && (is_int8 || !gemm.has_bias)) {
      return "its epilogue is not tuned";
    }
    const bool is_understood = operation_.are_defaults_but(
        set, {kComputeType, kScaleType, kTransposeA, kEpilogue, kBiasPointer, kBiasType,
              kAScalePointer, kBScalePointer, kAScaleMode, kBScaleMode, kSmCountTarget});
    return is_understood ? nullptr
                         : "it sets an attribute that is not tuned, such as a scale for D";
  }

  static Reason term_obstacle(const Values& set, const Gemm& gemm) {
    // Unless told, cuBLASLt takes a bias to be of the output's dtype, but for this one pair.
    const int implied =
        gemm.dtype == kFp8 && gemm.out_dtype == kFloat32 ? kBfloat16 : gemm.out_dtype;
    if (gemm.has_bias &&
        (gemm.bias_dtype == kUnsetType ? implied : gemm.bias_dtype) != gemm.out_dtype) {
      return "its bias is not of the output's dtype";
    }
    const int mode = gemm.has_row_scales ? kRowScales : kTensorScale;
    const bool is_scaled = gemm.has_row_scales || gemm.has_w_scale || gemm.has_x_scale;
    if (set[kAScaleMode] != mode || set[kBScaleMode] != mode || (is_scaled && gemm.dtype != kFp8)) {
      return "its kind of scales is not tuned";
    }
    const auto addresses =
        set[kAScalePointer] | set[kBScalePointer] | (gemm.has_bias ? set[kBiasPointer] : 0);
    return addresses % kTermAlignmentBytes ? "a scale or the bias is not aligned to 16 bytes"
                                           : nullptr;
  }

  template <typename Number>
  static bool is_plain_product(const Matmul& call) {
    Number alpha, beta;
    std::memcpy(&alpha, call.alpha, sizeof alpha);
    std::memcpy(&beta, call.beta, sizeof beta);
    return alpha == 1 && beta == 0;
  }

  Attributes operation_, layout_;
};

}  // namespace lttune::preload
