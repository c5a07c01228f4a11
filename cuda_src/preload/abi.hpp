// The little that we need of cublasLt.h, cublas_api.h and cuda.h, so that building takes no
// toolkit. It is the same in CUDA 12 and 13; tests/preload/abi.cpp holds it to the real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "../lttune/numbers.hpp"

namespace lttune::preload {

using namespace detail;

using Status = int;  // Of cuBLAS or the driver. Zero is success.
using Handle = void*;
using Descriptor = void*;
using Stream = void*;

struct Algo {
  std::uint64_t data[8];
};

struct AlgoCheck {
  Algo algo;
  std::size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

enum OperationAttribute : int {
  kComputeType = 0,
  kScaleType = 1,
  kPointerMode = 2,
  kTransposeA = 3,
  kTransposeB = 4,
  kEpilogue = 7,
  kBiasPointer = 8,
  kSmCountTarget = 15,
  kAScalePointer = 17,
  kBScalePointer = 18,
  kFastAccumulation = 25,
  kBiasType = 26,
  kAScaleMode = 31,
  kBScaleMode = 32
};

enum LayoutAttribute : int {
  kType = 0,
  kRows = 2,
  kColumns = 3,
  kLeadingDimension = 4,
  kBatchCount = 5,
  kBatchStride = 6
};

// A layout's attributes that count only in the grouped batch mode, which we never swap. A program
// that was built before cuBLAS 13.2 may have a layout on its stack with no room for them, and
// asking for them would make the library read past its end.
inline constexpr std::initializer_list<int> kGroupedAttributes = {9, 10, 11, 12, 13};

// The least alignment of A, B, C and D that an algorithm can take.
inline constexpr int kAlignmentCapabilities[] = {16, 17, 18, 19};

inline constexpr int kCompute32F = 68, kCompute32I = 72;
inline constexpr int kNotTransposed = 0, kTransposed = 1;
inline constexpr int kNoEpilogue = 1, kBiasEpilogue = 4;
inline constexpr int kTensorScale = 0, kRowScales = 3;
inline constexpr int kUnsetType = -1;
inline constexpr int kHostPointers = 0;
inline constexpr int kDefaultGemm = -1, kDefaultTensorGemm = 99;
inline constexpr int kPedanticMath = 2, kMathModeMask = 15;
inline constexpr int kRelaxedCapture = 2;
inline constexpr int kSmCountAttribute = 16;

// The arguments of cublasLtMatmul, in its order.
struct Matmul {
  Handle handle;
  Descriptor operation;
  const void* alpha;
  const void* a;
  Descriptor a_layout;
  const void* b;
  Descriptor b_layout;
  const void* beta;
  const void* c;
  Descriptor c_layout;
  void* d;
  Descriptor d_layout;
  const Algo* algo;
  void* workspace;
  std::size_t workspace_bytes;
  Stream stream;
};

// The arguments of cublasGemmEx, in its order. Its m is our N, and its n our M.
struct GemmEx {
  Handle handle;
  int transpose_a, transpose_b, m, n, k;
  const void* alpha;
  const void* a;
  int a_type, a_stride;
  const void* b;
  int b_type, b_stride;
  const void* beta;
  void* c;
  int c_type, c_stride, compute_type, algo;
};

}  // namespace lttune::preload
