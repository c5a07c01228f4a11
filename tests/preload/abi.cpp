// Compiles only if our copies of NVIDIA's numbers and structs agree with the real headers.

#include <cublasLt.h>
#include <cuda.h>

#include <preload/libraries.hpp>
#include <type_traits>

using namespace lttune::preload;

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))

SAME(sizeof(Algo), sizeof(cublasLtMatmulAlgo_t));
SAME(sizeof(AlgoCheck), sizeof(cublasLtMatmulHeuristicResult_t));
SAME(offsetof(AlgoCheck, workspace_bytes),
     offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));
SAME(alignof(Algo), alignof(cublasLtMatmulAlgo_t));
SAME(alignof(AlgoCheck), alignof(cublasLtMatmulHeuristicResult_t));

// Pointers and numbers of the same sizes, in the same order.
template <typename Ours, typename... OurArguments, typename Theirs, typename... TheirArguments>
constexpr bool are_alike(Ours (*)(OurArguments...), Theirs (*)(TheirArguments...)) {
  return sizeof(Ours) == sizeof(Theirs) &&
         ((sizeof(OurArguments) == sizeof(TheirArguments)) && ...) &&
         ((std::is_pointer_v<OurArguments> == std::is_pointer_v<TheirArguments>) && ...);
}

#define ALIKE(ours, theirs) static_assert(are_alike(decltype(ours){}, decltype(&theirs){}))

ALIKE(Lt::version, cublasLtGetVersion);
ALIKE(Lt::create_operation, cublasLtMatmulDescCreate);
ALIKE(Lt::destroy_operation, cublasLtMatmulDescDestroy);
ALIKE(Lt::get_operation, cublasLtMatmulDescGetAttribute);
ALIKE(Lt::set_operation, cublasLtMatmulDescSetAttribute);
ALIKE(Lt::create_layout, cublasLtMatrixLayoutCreate);
ALIKE(Lt::destroy_layout, cublasLtMatrixLayoutDestroy);
ALIKE(Lt::get_layout, cublasLtMatrixLayoutGetAttribute);
ALIKE(Lt::init_algo, cublasLtMatmulAlgoInit);
ALIKE(Lt::get_algo, cublasLtMatmulAlgoConfigGetAttribute);
ALIKE(Lt::set_algo, cublasLtMatmulAlgoConfigSetAttribute);
ALIKE(Lt::get_capability, cublasLtMatmulAlgoCapGetAttribute);
ALIKE(Lt::check_algo, cublasLtMatmulAlgoCheck);
ALIKE(Lt::matmul, cublasLtMatmul);
ALIKE(Blas::get_stream, cublasGetStream_v2);
ALIKE(Blas::get_pointer_mode, cublasGetPointerMode_v2);
ALIKE(Blas::get_math_mode, cublasGetMathMode);
ALIKE(Blas::get_sm_count_target, cublasGetSmCountTarget);

SAME(kFloat32, CUDA_R_32F);
SAME(kFloat16, CUDA_R_16F);
SAME(kInt8, CUDA_R_8I);
SAME(kInt32, CUDA_R_32I);
SAME(kBfloat16, CUDA_R_16BF);
SAME(kFp8, CUDA_R_8F_E4M3);

SAME(kTile, CUBLASLT_ALGO_CONFIG_TILE_ID);
SAME(kSplitK, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
SAME(kReduction, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME);
SAME(kSwizzle, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING);
SAME(kCustomOption, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION);
SAME(kStages, CUBLASLT_ALGO_CONFIG_STAGES_ID);
SAME(kInnerShape, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID);
SAME(kClusterShape, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
SAME(kAlignmentCapabilities[0], CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES);
SAME(kAlignmentCapabilities[1], CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES);
SAME(kAlignmentCapabilities[2], CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_C_BYTES);
SAME(kAlignmentCapabilities[3], CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES);

SAME(kComputeType, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
SAME(kScaleType, CUBLASLT_MATMUL_DESC_SCALE_TYPE);
SAME(kPointerMode, CUBLASLT_MATMUL_DESC_POINTER_MODE);
SAME(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
SAME(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME(kSmCountTarget, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
SAME(kAScalePointer, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
SAME(kBScalePointer, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
SAME(kFastAccumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
SAME(kBiasType, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);

SAME(kType, CUBLASLT_MATRIX_LAYOUT_TYPE);
SAME(kRows, CUBLASLT_MATRIX_LAYOUT_ROWS);
SAME(kColumns, CUBLASLT_MATRIX_LAYOUT_COLS);
SAME(kLeadingDimension, CUBLASLT_MATRIX_LAYOUT_LD);
SAME(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
SAME(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);

SAME(kCompute32F, CUBLAS_COMPUTE_32F);
SAME(kCompute32I, CUBLAS_COMPUTE_32I);
SAME(kNotTransposed, CUBLAS_OP_N);
SAME(kTransposed, CUBLAS_OP_T);
SAME(kNoEpilogue, CUBLASLT_EPILOGUE_DEFAULT);
SAME(kBiasEpilogue, CUBLASLT_EPILOGUE_BIAS);
SAME(kHostPointers, CUBLASLT_POINTER_MODE_HOST);
SAME(kHostPointers, CUBLAS_POINTER_MODE_HOST);
SAME(kDefaultGemm, CUBLAS_GEMM_DEFAULT);
SAME(kDefaultTensorGemm, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
SAME(kPedanticMath, CUBLAS_PEDANTIC_MATH);
SAME(kMathModeMask + 1, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
SAME(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(kSmCountAttribute, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);

#define SINCE(major, minor) (CUBLAS_VER_MAJOR * 100 + CUBLAS_VER_MINOR >= major * 100 + minor)

#if SINCE(12, 8)
SAME(kAScaleMode, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
SAME(kBScaleMode, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
SAME(kTensorScale, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
#endif

#if SINCE(12, 9)
SAME(kRowScales, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#endif

#if SINCE(13, 2)
SAME(kGroupedAttributes.begin()[0], CUBLASLT_GROUPED_MATRIX_LAYOUT_ROWS_ARRAY);
SAME(kGroupedAttributes.begin()[1], CUBLASLT_GROUPED_MATRIX_LAYOUT_COLS_ARRAY);
SAME(kGroupedAttributes.begin()[2], CUBLASLT_GROUPED_MATRIX_LAYOUT_LD_ARRAY);
SAME(kGroupedAttributes.begin()[3], CUBLASLT_GROUPED_MATRIX_LAYOUT_ROWS_COLS_ARRAY_INTEGER_WIDTH);
SAME(kGroupedAttributes.begin()[4], CUBLASLT_GROUPED_MATRIX_LAYOUT_LD_ARRAY_INTEGER_WIDTH);
#endif
