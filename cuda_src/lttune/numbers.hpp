// The numbers by which cuBLASLt knows what a cache names. They are part of its binary interface,
// the same in every release, so code that has no CUDA headers can use them too.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "entry.hpp"

namespace lttune::detail {

// Values of cudaDataType_t.
enum DataType : int {
  kFloat32 = 0,
  kFloat16 = 2,
  kInt8 = 3,
  kInt32 = 10,
  kBfloat16 = 14,
  kFp8 = 28
};

inline constexpr struct {
  DataType type;
  std::string_view name;
} kDtypes[] = {{kInt8, "int8"},       {kInt32, "int32"},     {kBfloat16, "bfloat16"},
               {kFloat16, "float16"}, {kFloat32, "float32"}, {kFp8, "float8_e4m3fn"}};

// Values of cublasLtMatmulAlgoConfigAttributes_t.
enum Config : int {
  kTile = 1,
  kSplitK = 2,
  kReduction = 3,
  kSwizzle = 4,
  kCustomOption = 5,
  kStages = 6,
  kInnerShape = 7,
  kClusterShape = 8
};

// Calls set(attribute, value) for each attribute of the plan, until one call returns false.
template <typename Set>
bool set_attributes(const LtPlan& plan, Set set) {
  return set(kTile, plan.tile) && set(kSplitK, plan.split_k) && set(kReduction, plan.reduction) &&
         set(kSwizzle, plan.swizzle) && set(kCustomOption, plan.custom_option) &&
         set(kStages, plan.stages) && set(kInnerShape, plan.inner_shape) &&
         set(kClusterShape, plan.cluster_shape);
}

// What cublasLtGetVersion returns, as a cache writes it.
inline std::string version_text(std::size_t number) {
  return std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) + "." +
         std::to_string(number % 100);
}

}  // namespace lttune::detail
