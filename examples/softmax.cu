// Softmax over rows of COLUMNS floats. A block keeps its row in registers, so it is read once.
// It indexes with int, which is why the caller hands it fewer than 2^31 elements at a time.
//
// With STREAMING, loads and stores tell the caches that nothing will be used again.
constexpr int kHeld = (COLUMNS + BLOCK - 1) / BLOCK, kWarps = BLOCK / 32;

template <class Combine>
__device__ float across_block(float value, float* partial, Combine combine) {
  for (int distance = 1; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, partial[warp]);
  return value;
}

extern "C" __global__ void __launch_bounds__(BLOCK) softmax(float* y, const float* x) {
  __shared__ float largests[kWarps], totals[kWarps];
  const int first = blockIdx.x * COLUMNS + threadIdx.x;
  const auto is_held = [](int i) { return i * BLOCK + threadIdx.x < COLUMNS; };
  const float lowest = __int_as_float(0xff800000);

  float held[kHeld], largest = lowest, total = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const float* const from = x + first + i * BLOCK;
    held[i] = !is_held(i) ? lowest : STREAMING ? __ldcs(from) : *from;
    largest = fmaxf(largest, held[i]);
  }
  largest = across_block(largest, largests, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (int i = 0; i < kHeld; ++i) total += held[i] = expf(held[i] - largest);
  const float scale = 1 / across_block(total, totals, [](float a, float b) { return a + b; });
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (!is_held(i)) break;
    if (STREAMING) __stcs(y + first + i * BLOCK, held[i] * scale);
    if (!STREAMING) y[first + i * BLOCK] = held[i] * scale;
  }
}
