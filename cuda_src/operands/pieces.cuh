// Rows of floats, a few elements at a time.
//
// IN_DTYPE is their dtype. Rows start and end on a multiple of WIDTH elements.
#pragma once

#include "common/types.cuh"

constexpr Dtype kInDtype = Dtype::IN_DTYPE;
constexpr int kInBytes = item_bytes(kInDtype);
constexpr int kPiece = 8;  // The adjacent elements that a thread takes at a time.

struct Piece {
  float values[kPiece];
};

// A thread's share of kCount * 32 adjacent pieces that its warp holds, and their places in the row.
template <int kCount>
struct Span {
  Piece pieces[kCount];
  int indices[kCount];
};

// A piece as it lies in memory, with zeros past the row's end.
struct RawPiece {
  struct alignas(kInBytes* WIDTH) Load {
    uint16_t halves[kInBytes / 2 * WIDTH];
  };
  Load loads[kPiece / WIDTH];

  __device__ static RawPiece load(const char* row, int k, int piece) {
    RawPiece raw = {};
    const Load* const from = reinterpret_cast<const Load*>(row + int64_t{piece} * sizeof(raw));
    const int64_t left = k - int64_t{piece} * kPiece;
#pragma unroll
    for (int i = 0; i < kPiece / WIDTH; ++i) {
      if (i * WIDTH < left) raw.loads[i] = from[i];
    }
    return raw;
  }

  __device__ void store(char* row, int k, int piece) const {
    Load* const to = reinterpret_cast<Load*>(row + int64_t{piece} * sizeof(*this));
    const int64_t left = k - int64_t{piece} * kPiece;
#pragma unroll
    for (int i = 0; i < kPiece / WIDTH; ++i) {
      if (i * WIDTH < left) to[i] = loads[i];
    }
  }

  // Rounded to the nearest, with ties to even.
  __device__ static RawPiece of(const Piece& piece) {
    RawPiece raw;
#pragma unroll
    for (int i = 0; i < kPiece * kInBytes / 2; i += 2) {
      const uint32_t word = kInBytes == 4 ? __float_as_uint(piece.values[i / 2])
                                          : pack_halves<kInDtype>(piece.values[i % kPiece],
                                                                  piece.values[(i + 1) % kPiece]);
      raw.half(i) = word, raw.half(i + 1) = word >> 16;
    }
    return raw;
  }

  __device__ uint16_t& half(int i) {
    constexpr int kPerLoad = kInBytes / 2 * WIDTH;
    return loads[i / kPerLoad].halves[i % kPerLoad];
  }

  __device__ float operator[](int i) const {
    const uint16_t* const halves = loads[i / WIDTH].halves + i % WIDTH * kInBytes / 2;
    if constexpr (kInDtype == Dtype::float32) {
      return __uint_as_float(halves[0] | uint32_t{halves[1]} << 16);
    } else {
      return widen<kInDtype>(halves[0]);
    }
  }
};
