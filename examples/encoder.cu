// GPT-2's encoder: out[b, t, :] = wte[token[b, t], :] + wpe[t, :], for T positions of C FLOATs.
//
// SHARE says what one thread takes: 0 a token, 1 an element, and 2 sixteen bytes.
#include <cuda_bf16.h>

constexpr unsigned kWidth = SHARE == 2 ? 16 / sizeof(FLOAT) : 1, kPieces = C / kWidth;
static_assert(C % kWidth == 0);

struct alignas(kWidth * sizeof(FLOAT)) Piece {
  FLOAT values[kWidth];
};

extern "C" __global__ void __launch_bounds__(BLOCK)
    encode(Piece* out, const int* tokens, const Piece* wte, const Piece* wpe, unsigned rows) {
  const unsigned thread = blockIdx.x * BLOCK + threadIdx.x, row = SHARE ? thread / kPieces : thread;
#if __CUDA_ARCH__ >= 900
  // A dependent kernel starts early, and must wait here for the one before it.
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
  if (row >= rows) return;
  const Piece* const word = wte + size_t(tokens[row]) * kPieces;
  for (unsigned turn = 0; turn < (SHARE ? 1 : kPieces); ++turn) {
    const unsigned at = SHARE ? thread % kPieces : turn;
    Piece sum = wpe[row % T * kPieces + at];
    const Piece part = word[at];
    for (int i = 0; i < kWidth; ++i) sum.values[i] = float(sum.values[i]) + float(part.values[i]);
    out[size_t{row} * kPieces + at] = sum;
  }
}
