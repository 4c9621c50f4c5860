// What the kernels share that multiply weights with a few tokens.
#pragma once

#include "device.cuh"

namespace hot_path {

constexpr int kDotThreads = 256;

template <class T, int N>
HOT_PATH_INLINE float dot(const Vector<T, N>& a, const Vector<T, N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

// Adds up the values of each kMembers consecutive threads, for the first of them. A barrier must lie between two
// calls.
template <int kMembers>
HOT_PATH_INLINE float sum_for_first(float value) {
  constexpr int kStep = HOT_PATH_NVIDIA ? kTeam : 1;  // where there are shuffles, they add up each team
  __shared__ float parts[kDotThreads / kMembers][kMembers / kStep + 1];
  if (kStep > 1) value = team_reduce(value, Sum());
  float* mine = parts[threadIdx.x / kMembers];
  if (threadIdx.x % kStep == 0) mine[threadIdx.x % kMembers / kStep] = value;
  __syncthreads();
  if (threadIdx.x % kMembers) return 0;
#pragma unroll
  for (int i = 1; i < kMembers / kStep; ++i) value += mine[i];
  return value;
}

}  // namespace hot_path
