// GPT-2's encoder: out[b, t, :] = wte[token[b, t], :] + wpe[t, :].
//
// FLOAT is the element type. SHARE says what one thread takes: 0 a token, 1 an element, and
// 2 sixteen bytes, which must divide a row.
#include <cuda_bf16.h>

constexpr int kWidth = SHARE == 2 ? 16 / sizeof(FLOAT) : 1;

struct alignas(kWidth * sizeof(FLOAT)) Piece {
  FLOAT values[kWidth];
};

extern "C" __global__ void __launch_bounds__(BLOCK)
    encode(Piece* __restrict__ out, const int* __restrict__ tokens, const Piece* __restrict__ wte,
           const Piece* __restrict__ wpe, unsigned rows, unsigned positions, unsigned channels) {
  const unsigned pieces = channels / kWidth, thread = blockIdx.x * BLOCK + threadIdx.x;
  const unsigned row = SHARE ? thread / pieces : thread;
  if (row >= rows) return;
  const unsigned first = SHARE ? thread - row * pieces : 0, end = SHARE ? first + 1 : pieces;
  for (unsigned at = first; at < end; ++at) {
    Piece sum = wte[size_t(tokens[row]) * pieces + at];
    const Piece position = wpe[row % positions * pieces + at];
    for (int i = 0; i < kWidth; ++i) {
      sum.values[i] = float(sum.values[i]) + float(position.values[i]);
    }
    out[size_t{row} * pieces + at] = sum;
  }
}
