// CUTLASS's int8 GEMM on mma.sync, in the tilings that engines and its profiler pick for an A100.
// bfloat16 out, with one scale for all outputs, which is less work than lttune's epilogue.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm.h>

namespace {

namespace gemm = cutlass::gemm;
using Out = cutlass::bfloat16_t;

template <int kM, int kN, int kK, int kWarpM, int kWarpN, int kStages>
cutlass::Status run(const int8_t* x, const int8_t* w, Out* y, float scale, int m, int k, int n,
                    cudaStream_t stream) {
  using Scale = cutlass::epilogue::thread::LinearCombination<
      Out, 8, int32_t, float, cutlass::epilogue::thread::ScaleType::OnlyAlphaScaling>;
  using Gemm =
      gemm::device::Gemm<int8_t, cutlass::layout::RowMajor, int8_t, cutlass::layout::ColumnMajor,
                         Out, cutlass::layout::RowMajor, int32_t, cutlass::arch::OpClassTensorOp,
                         cutlass::arch::Sm80, gemm::GemmShape<kM, kN, kK>,
                         gemm::GemmShape<kWarpM, kWarpN, kK>, gemm::GemmShape<16, 8, 32>, Scale,
                         gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, kStages>;
  return Gemm{}({{m, n, k}, {x, k}, {w, k}, {y, n}, {y, n}, {scale, 0}}, nullptr, stream);
}

constexpr decltype(&run<64, 64, 64, 32, 32, 5>) kTilings[] = {
    run<16, 64, 128, 16, 32, 5>,  run<32, 64, 128, 32, 32, 5>,  run<64, 64, 128, 32, 32, 5>,
    run<64, 128, 128, 32, 64, 4>, run<128, 128, 64, 64, 64, 5>, run<128, 128, 128, 64, 64, 3>,
    run<128, 256, 64, 64, 64, 3>, run<256, 128, 64, 64, 64, 3>, run<128, 256, 128, 64, 64, 3>,
};

}  // namespace

// Returns 0 on success, and -1 if there is no such tiling.
extern "C" __attribute__((visibility("default"))) int cutlass_sm80(int tiling, const int8_t* x,
                                                                   const int8_t* w, Out* y,
                                                                   float scale, int m, int k, int n,
                                                                   cudaStream_t stream) {
  if (tiling >= sizeof(kTilings) / sizeof(*kTilings)) return -1;
  return static_cast<int>(kTilings[tiling](x, w, y, scale, m, k, n, stream));
}
