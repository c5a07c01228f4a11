// The kernel for M <= TILE_M, on sm_80 and later. decode.cuh has its design.
//
// Quantising x in here, in every block, would save a launch, but it is slower even for one token.
#include "gemm/decode.cuh"

struct AllTokens {
  int count;

  __device__ int in_row(int token) const { return token; }
  __device__ int out_row(int token) const { return token; }
};

extern "C" __global__ void __launch_bounds__(kThreads) decode(const __grid_constant__ Gemm gemm) {
  if (!gemm.constant_weights) wait_for_previous_kernel(/*admit_next=*/false);
  decode_tile(gemm, gemm.w, 0, blockIdx.x * kTileChannels, AllTokens{gemm.m}, [&] {
    if (gemm.constant_weights) wait_for_previous_kernel(/*admit_next=*/true);
  });
}
