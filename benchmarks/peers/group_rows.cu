// The gather and the scatter-add of the unfused baseline, as fast as they can plainly be: up to
// 16 bytes a thread, and no atomics, since a group has each output row once.
#include <cuda_fp16.h>

struct alignas(WIDTH * sizeof(FLOAT)) Piece {
  FLOAT values[WIDTH];
};

extern "C" __global__ void gather(Piece* to, const Piece* from, const int* rows, int count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count * PIECES) to[i] = from[rows[i / PIECES] * PIECES + i % PIECES];
}

extern "C" __global__ void scatter_add(Piece* to, const Piece* from, const int* rows, int count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count * PIECES) return;
  Piece* const place = to + rows[i / PIECES] * PIECES + i % PIECES;
  Piece sum = *place;
  const Piece part = from[i];
  for (int j = 0; j < WIDTH; ++j) sum.values[j] += part.values[j];
  *place = sum;
}
