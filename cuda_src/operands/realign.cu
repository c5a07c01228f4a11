// Copies an int8 matrix with any address and stride into rows that start on 16 bytes, which is
// what the GEMM kernels read. A thread writes 16 bytes.
#include "common/types.cuh"

struct Realign {
  const uint8_t* from;
  uint4* to;
  int64_t stride;
  int rows, k;
};

extern "C" __global__ void realign(const __grid_constant__ Realign args) {
  const uint64_t index = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const uint32_t pieces = ceil_div(args.k, 16);
  const int64_t row = index / pieces;
  const int at_k = (index - row * pieces) * 16;
  wait_for_previous_kernel(/*admit_next=*/false);
  if (row >= args.rows) return;

  const uint8_t* const from = args.from + row * args.stride + at_k;
  uint32_t words[4] = {};
  if (at_k && at_k + 20 <= args.k) {
    // The five aligned words that cover the 16 bytes all lie within the row.
    const uint32_t skew = reinterpret_cast<uint64_t>(from) % 4;
    const uint32_t* const covering = reinterpret_cast<const uint32_t*>(from - skew);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(covering[i], covering[i + 1], 8 * skew);
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (at_k + i < args.k) words[i / 4] |= uint32_t{from[i]} << i % 4 * 8;
    }
  }
  args.to[index] = {words[0], words[1], words[2], words[3]};
}
