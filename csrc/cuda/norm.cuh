// A sum of squares in double precision, in an order that depends on the size alone.
#pragma once

#include <stdint.h>

#include "cuda/formats.cuh"

namespace ts::cuda {

constexpr int kNormGroup = 16;
constexpr int kNormThreads = kNormGroup * kNormGroup;
constexpr int kNormBlocks = kNormThreads;  // at most, so that one block can add their sums

// Valid in thread 0.
__device__ inline double block_sum(double value) {
  __shared__ double values[kNormThreads], groups[kNormGroup];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < kNormGroup) {
    double sum = 0;
    for (int i = 0; i < kNormGroup; ++i) sum += values[i * kNormGroup + threadIdx.x];
    groups[threadIdx.x] = sum;
  }
  __syncthreads();
  double sum = 0;
  for (int i = 0; i < kNormGroup && threadIdx.x == 0; ++i) sum += groups[i];
  return sum;
}

template <class Format>
__global__ void __launch_bounds__(kNormThreads)
    squares_kernel(const typename Format::Stored* values, int64_t size, double* block_sums) {
  const int64_t stride = int64_t{gridDim.x} * kNormThreads * kLanes;
  double sum = 0;
  for (int64_t start = (int64_t{blockIdx.x} * kNormThreads + threadIdx.x) * kLanes; start < size;
       start += stride) {
    const auto pack = load(values + start, size - start);
    for (int i = 0; i < kLanes; ++i) {
      const double value = Format::widen(pack.lanes[i]);
      sum += value * value;
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

static __global__ void __launch_bounds__(kNormThreads)
    total_kernel(const double* block_sums, unsigned count, double* total) {
  const double sum = block_sum(threadIdx.x < count ? block_sums[threadIdx.x] : 0);
  if (threadIdx.x == 0) *total = sum;
}

}  // namespace ts::cuda
