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

// A thread's share of kCount * 32 adjacent pieces that its warp holds.
template <int kCount>
struct Span {
  Piece pieces[kCount];
  int first;

  __device__ int index(int i) const { return first + i * kWarpSize; }
};

// A piece as it lies in memory, with zeros past the row's end. It is held in whole words, as a
// 16-bit value would take a register of its own.
struct RawPiece {
  static constexpr int kWords = kPiece * kInBytes / 4, kLoadWords = kInBytes * WIDTH / 4;
  struct alignas(kLoadWords ? 4 * kLoadWords : 4) Load {
    uint32_t words[kLoadWords ? kLoadWords : 1];
  };
  uint32_t words[kWords];

  __device__ static RawPiece load(const char* row, int k, int piece) {
    RawPiece raw = {};
    row += int64_t{piece} * sizeof(raw);
#pragma unroll
    for (int i = 0; i < kPiece / WIDTH; ++i) {
      if (i * WIDTH >= k - piece * kPiece) continue;
      if constexpr (kLoadWords) {
        const Load load = reinterpret_cast<const Load*>(row)[i];
#pragma unroll
        for (int j = 0; j < kLoadWords; ++j) raw.words[i * kLoadWords + j] = load.words[j];
      } else {
        raw.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(row)[i]} << i % 2 * 16;
      }
    }
    return raw;
  }

  __device__ void store(char* row, int k, int piece) const {
    row += int64_t{piece} * sizeof(*this);
#pragma unroll
    for (int i = 0; i < kPiece / WIDTH; ++i) {
      if (i * WIDTH >= k - piece * kPiece) continue;
      if constexpr (kLoadWords) {
        Load load;
#pragma unroll
        for (int j = 0; j < kLoadWords; ++j) load.words[j] = words[i * kLoadWords + j];
        reinterpret_cast<Load*>(row)[i] = load;
      } else {
        reinterpret_cast<uint16_t*>(row)[i] = words[i / 2] >> i % 2 * 16;
      }
    }
  }

  // Rounded to the nearest, with ties to even.
  __device__ static RawPiece of(const Piece& piece) {
    RawPiece raw;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      raw.words[i] = kInBytes == 4 ? __float_as_uint(piece.values[i])
                                   : pack_halves<kInDtype>(piece.values[2 * i % kPiece],
                                                           piece.values[(2 * i + 1) % kPiece]);
    }
    return raw;
  }

  __device__ float operator[](int i) const {
    if constexpr (kInDtype == Dtype::float32) {
      return __uint_as_float(words[i]);
    } else if constexpr (kInDtype == Dtype::bfloat16) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return widen<kInDtype>(words[i / 2] >> i % 2 * 16);
    }
  }
};
