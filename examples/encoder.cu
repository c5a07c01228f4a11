// GPT-2's encoder: out[b, t, :] = wte[token[b, t], :] + wpe[t, :], for T positions of C FLOATs.
//
// SHARE says what one thread takes: 0 a token, 1 an element, and 2 sixteen bytes.
#include <cuda_bf16.h>

constexpr unsigned kWidth = SHARE == 2 ? 16 / sizeof(FLOAT) : 1, kPieces = C / kWidth;
static_assert(C % kWidth == 0);

struct alignas(kWidth * sizeof(FLOAT)) Piece {
  FLOAT values[kWidth];
};

__device__ void add(Piece* out, const Piece* word, const Piece position) {
  Piece sum;
  uint4* const bits = reinterpret_cast<uint4*>(&sum);
  // Streaming loads and stores leave the caches to wpe, which alone is used again.
  if (SHARE == 2) *bits = __ldcs(reinterpret_cast<const uint4*>(word));
  if (SHARE != 2) sum = *word;
  for (int i = 0; i < kWidth; ++i) sum.values[i] = float(sum.values[i]) + float(position.values[i]);
  if (SHARE == 2) __stcs(reinterpret_cast<uint4*>(out), *bits);
  if (SHARE != 2) *out = sum;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
    encode(Piece* __restrict__ out, const int* __restrict__ tokens, const Piece* __restrict__ wte,
           const Piece* __restrict__ wpe, unsigned rows) {
  const unsigned thread = blockIdx.x * BLOCK + threadIdx.x, row = SHARE ? thread / kPieces : thread;
  if (row >= rows) return;
  for (unsigned i = 0; i < (SHARE ? 1 : kPieces); ++i) {
    const unsigned at = SHARE ? thread % kPieces : i;
    add(out + size_t{row} * kPieces + at, wte + size_t(tokens[row]) * kPieces + at,
        wpe[row % T * kPieces + at]);
  }
}
