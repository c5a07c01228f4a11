// The peer to beat: CUTLASS's fused int8 gemm-dequant, with the sm_90 tile table that vLLM ships.
// Per-token and per-channel scales, bfloat16 out. Built by benchmarks/peers/native.py.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace {

namespace fusion = cutlass::epilogue::fusion;
namespace gemm = cutlass::gemm;
using cute::Int;
using Out = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;
using Plain = gemm::KernelTmaWarpSpecialized;
using Pingpong = gemm::KernelTmaWarpSpecializedPingpong;

#ifdef CUTLASS_ENABLE_GDC_FOR_SM90
constexpr bool kDependentLaunch = true;
#else
constexpr bool kDependentLaunch = false;
#endif

template <int kM, int kN, int kK = 1>
using Shape3 = cute::Shape<Int<kM>, Int<kN>, Int<kK>>;

template <class Result>
using Multiply = fusion::Sm90Compute<cutlass::multiplies, Result, float,
                                     cutlass::FloatRoundStyle::round_to_nearest>;

struct Operands {
  const int8_t *x, *w;
  Out* y;
  const float *w_scale, *x_scale;
  int m, k, n;
  cudaStream_t stream;
};

template <class Tile, class Cluster, class Schedule>
cutlass::Status run(const Operands& in) {
  using TimesXScale = fusion::Sm90EVT<Multiply<float>, fusion::Sm90ColBroadcast<0, Tile, float>,
                                      fusion::Sm90AccFetch>;
  using Dequantize =
      fusion::Sm90EVT<Multiply<Out>, fusion::Sm90RowBroadcast<0, Tile, float>, TimesXScale>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, int32_t, float, void, RowMajor, 8, Out,
      RowMajor, 8, cutlass::epilogue::TmaWarpSpecialized, Dequantize>::CollectiveOp;
  using Stages =
      gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, int8_t, RowMajor, 16, int8_t,
      ColumnMajor, 16, int32_t, Tile, Cluster, Stages, Schedule>::CollectiveOp;
  using Kernel = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                             gemm::PersistentScheduler>;
  using Gemm = gemm::device::GemmUniversalAdapter<Kernel>;

  const auto input_stride = cute::make_stride(int64_t{in.k}, Int<1>{}, int64_t{0});
  const auto output_stride = cute::make_stride(int64_t{in.n}, Int<1>{}, int64_t{0});
  const typename Gemm::Arguments arguments{
      gemm::GemmUniversalMode::kGemm,
      {in.m, in.n, in.k, 1},
      {in.x, input_stride, in.w, input_stride},
      {{{in.w_scale}, {{in.x_scale}, {}, {}}, {}}, nullptr, output_stride, in.y, output_stride}};
  if (const auto status = Gemm::can_implement(arguments); status != cutlass::Status::kSuccess)
    return status;
  return Gemm{}.run(arguments, /*workspace=*/nullptr, in.stream, /*cuda_adapter=*/nullptr,
                    kDependentLaunch);
}

cutlass::Status dispatch(const Operands& in) {
  if (in.m <= 32 && in.n < 8192) return run<Shape3<64, 64, 256>, Shape3<1, 8>, Plain>(in);
  if (in.m <= 32) return run<Shape3<64, 128, 256>, Shape3<1, 4>, Plain>(in);
  if (in.m <= 64) return run<Shape3<64, 64, 256>, Shape3<1, 1>, Plain>(in);
  if (in.m <= 128) return run<Shape3<64, 128, 128>, Shape3<2, 1>, Pingpong>(in);
  return run<Shape3<128, 128, 128>, Shape3<2, 1>, Pingpong>(in);
}

}  // namespace

// Returns 0 on success.
extern "C" __attribute__((visibility("default"))) int cutlass_gemm_dequant(
    const int8_t* x, const int8_t* w, Out* y, const float* w_scale, const float* x_scale, int m,
    int k, int n, cudaStream_t stream) {
  return static_cast<int>(dispatch({x, w, y, w_scale, x_scale, m, k, n, stream}));
}
