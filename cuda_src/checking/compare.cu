// Counting the values of an output that are too far from the right ones.
#include "checking/values.cuh"

constexpr int kThreads = 256;

struct Comparison {
  const void *found, *expected;
  uint64_t* mismatches;
  int64_t count;
  double relative, absolute;
  Dtype found_dtype, expected_dtype;
};

// Written so that NaN, on either side, is a mismatch.
extern "C" __global__ void count_mismatches(const Comparison args) {
  uint64_t mismatches = 0;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < args.count;
       i += int64_t{gridDim.x} * kThreads) {
    const double found = value(args.found, args.found_dtype, i);
    const double expected = value(args.expected, args.expected_dtype, i);
    const double allowed = isinf(expected) ? 0 : args.absolute + args.relative * fabs(expected);
    mismatches += !(found == expected || fabs(found - expected) <= allowed);
  }
  if (mismatches) atomicAdd(args.mismatches, mismatches);
}
