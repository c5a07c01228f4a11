// From a row of floats to int8: value = round(x / scale) + zero point, with ties to even.
//
// A block owns the row, and keeps it in registers between finding its range and rounding it.
// lttune/torch/plain.py has the same arithmetic in plain PyTorch.
//
// IN_DTYPE    is the floats' dtype. Rows start and end on a multiple of WIDTH elements.
// STATIC      takes the scale and the zero point as given.
// ASYMMETRIC  spreads the range from the lowest to the highest value over -128 to 127. Otherwise
//             the largest magnitude becomes 127.
// ROTATE      first applies the Hadamard transform to each whole block of 64 elements.
#pragma once

#include "common/types.cuh"

constexpr Dtype kInDtype = Dtype::IN_DTYPE;
constexpr int kInBytes = item_bytes(kInDtype);
constexpr int kPiece = 8;  // The adjacent elements that a thread takes at a time.
constexpr int kHeld = 4;   // Pieces that a thread keeps; the rest of a longer row is read twice.
constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

struct Piece {
  float values[kPiece];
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

  __device__ float operator[](int i) const {
    const uint16_t* const halves = loads[i / WIDTH].halves + i % WIDTH * kInBytes / 2;
    if constexpr (kInDtype == Dtype::float32) {
      return __uint_as_float(halves[0] | uint32_t{halves[1]} << 16);
    } else {
      return widen<kInDtype>(halves[0]);
    }
  }
};

// The Hadamard transform is six rounds that each turn pairs (a, b) into (a + b, a - b). Eight
// lanes hold a block, so three rounds lie within a thread and three go across lanes. Dividing by
// the square root of 64 keeps the length. The whole warp must call this together.
__device__ inline Piece rotated(Piece piece) {
  float (&v)[kPiece] = piece.values;
#pragma unroll
  for (int distance = 1; distance < kPiece; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (i & distance) continue;
      const float a = v[i], b = v[i + distance];
      v[i] = __fadd_rn(a, b), v[i + distance] = __fsub_rn(a, b);
    }
  }
#pragma unroll
  for (int distance = 1; distance < 64 / kPiece; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
    for (float& own : v) own = __fmaf_rn(own, sign, __shfl_xor_sync(kAllLanes, own, distance));
  }
#pragma unroll
  for (float& own : v) own = __fmul_rn(own, 0.125f);
  return piece;
}

// The floats to be rounded. The whole warp must call this together, with adjacent pieces.
__device__ inline Piece unpack(const RawPiece& raw, int k, int index) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) piece.values[i] = raw[i];
  if constexpr (ROTATE) {
    const int in_whole_blocks = k / 64 * (64 / kPiece), first = index - threadIdx.x % kWarpSize;
    if (first + kWarpSize <= in_whole_blocks) return rotated(piece);
    if (first < in_whole_blocks) {
      const Piece mixed = rotated(piece);
      if (index < in_whole_blocks) piece = mixed;
    }
  }
  return piece;
}

// Calls visit(piece, index) for this thread's pieces from `first` on, and perhaps one of zeros.
template <class Visit>
__device__ inline void for_each_piece(const char* row, int k, int first, Visit visit) {
  const int lane = threadIdx.x % kWarpSize, pieces = ceil_div(k, kPiece);
  for (int index = first + threadIdx.x; index - lane < pieces; index += blockDim.x) {
    visit(unpack(RawPiece::load(row, k, index), k, index), index);
  }
}

__device__ inline uint32_t warp_max(uint32_t value) {
#if LTTUNE_ARCH >= 80
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
#endif
}

// The extremes of some floats and zero, as bits. Among floats of one sign, the bits are ordered
// as the magnitudes are, with NaN last, so a maximum of integers cannot lose a NaN.
struct Range {
  uint32_t high = 0;        // A signed maximum passes over the negative floats.
  uint32_t low = kSignBit;  // An unsigned one passes over the positive floats.

  __device__ void add(uint32_t high_bits, uint32_t low_bits) {
    high = max(int(high), int(high_bits)), low = max(low, low_bits);
  }

  __device__ void add(const Piece& piece) {
#pragma unroll
    for (const float value : piece.values) add(__float_as_uint(value), __float_as_uint(value));
  }

  // Every thread ends with the range of the whole block.
  __device__ void join_block() {
    __shared__ uint2 of_warps[kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
    const uint2 own = {warp_max(high), warp_max(low)};
    if (lane == 0) of_warps[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    const uint2 other = lane < blockDim.x / kWarpSize ? of_warps[lane] : own;
    high = warp_max(other.x), low = warp_max(other.y);
  }
};

// Divides by one scale many times. A reciprocal and one correction give the correctly rounded
// quotient in three instructions, once a tiny scale has been moved up, out of underflow's way.
struct Divider {
  float boost, scale, reciprocal;

  __device__ explicit Divider(float given)
      : boost(given < 0x1p-80f ? 0x1p80f : 1), scale(given * boost), reciprocal(__frcp_rn(scale)) {}

  __device__ float of_boosted(float value) const {
    const float rough = __fmul_rn(value, reciprocal);
    return __fmaf_rn(__fmaf_rn(-rough, scale, value), reciprocal, rough);
  }
};

// What a row's integers stand for: (value - zero_point) * scale.
struct Grid {
  float scale;
  int zero_point;
};

// A row that is not finite gets the scale NaN, so that its row of a product is NaN.
__device__ inline Grid grid_for(const Range& range, Grid grid) {
  const uint32_t largest = max(range.high, range.low & ~kSignBit);
  if constexpr (ASYMMETRIC && !STATIC) {
    const float low = __uint_as_float(range.low);
    grid.scale = __fdiv_rn(__fsub_rn(__uint_as_float(range.high), low), 255);
    grid.zero_point = __float2int_rn(fminf(127, __fsub_rn(-128, __fdiv_rn(low, grid.scale))));
  } else if constexpr (!STATIC) {
    grid = {__fdiv_rn(__uint_as_float(largest), 127), 0};
  }
  if (max(largest, __float_as_uint(grid.scale) & ~kSignBit) >= kInfinityBits) {
    grid.scale = __uint_as_float(kNanBits);
  }
  if (!(grid.scale > 0)) grid.zero_point = 0;
  return grid;
}

// A piece's eight bytes.
__device__ inline uint2 rounded(Piece piece, const Grid& grid, const Divider& divider) {
  if (!(grid.scale > 0)) return {};
  // A symmetric range fits its scale, unless that is so tiny that it has lost digits.
  if (STATIC || ASYMMETRIC || divider.boost != 1) {
    const float low = ((STATIC || ASYMMETRIC ? -128 : -127) - grid.zero_point) * divider.scale;
    const float high = (127 - grid.zero_point) * divider.scale;
#pragma unroll
    for (float& value : piece.values) value = fmaxf(low, fminf(high, value * divider.boost));
  }
  // Adding 1.5 * 2^23 rounds to an integer in the lowest bits, far faster than a conversion does.
  const auto byte = [&](int i) {
    const float shifted = __fadd_rn(divider.of_boosted(piece.values[i]), 0x1.8p23f);
    return __float_as_uint(shifted) + (ASYMMETRIC ? grid.zero_point : 0);
  };
  const auto word = [&](int i) {
    return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40),
                       __byte_perm(byte(i + 2), byte(i + 3), 0x40), 0x5410);
  };
  return {word(0), word(4)};
}

// The whole block calls this. It calls store(index, bytes) for each piece of the row. `range` is
// what else the grid must cover, and `given` is the static grid.
template <class Store>
__device__ inline Grid quantize_row(const char* row, int k, Range range, Grid given, Store store) {
  const int first_not_held = kHeld * blockDim.x, pieces = ceil_div(k, kPiece);
  const auto index = [](int i) { return int(i * blockDim.x + threadIdx.x); };
  RawPiece raw[kHeld];
  Piece held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) raw[i] = RawPiece::load(row, k, index(i));
#pragma unroll
  for (int i = 0; i < kHeld; ++i) range.add(held[i] = unpack(raw[i], k, index(i)));
  for_each_piece(row, k, first_not_held, [&](const Piece& piece, int) { range.add(piece); });
  range.join_block();

  const Grid grid = grid_for(range, given);
  const Divider divider(grid.scale);
  const auto finish = [&](const Piece& piece, int at) {
    if (at < pieces) store(at, rounded(piece, grid, divider));
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) finish(held[i], index(i));
  for_each_piece(row, k, first_not_held, finish);
  return grid;
}
