// Chooses the element type, the instruction set and the threads at run time: nodes with different CPUs share a binary.
#pragma once

#include <algorithm>

#include "simd.h"

#if defined(__x86_64__) && !defined(HOT_PATH_PORTABLE)
#define HOT_PATH_AVX2 __attribute__((target("avx2,fma")))
#define HOT_PATH_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define HOT_PATH_AVX2
#define HOT_PATH_HAS_AVX2 false
#endif

namespace hot_path {

// `flatten` inlines all that the body calls, so each of the two holds its own copy of the kernel.
template <class Body>
HOT_PATH_AVX2 __attribute__((flatten, noinline)) void run_avx2(const Body& body, int64_t task) {
  body(task);
}

template <class Body>
__attribute__((flatten, noinline)) void run_baseline(const Body& body, int64_t task) {
  body(task);
}

// Runs body(task) for each task. `cost` is about the number of elements that one task touches.
template <class Body>
void parallel_for(int64_t tasks, int64_t cost, Executor threads, const Body& body) {
  constexpr int64_t kGrain = 16384;  // less work than this does not pay for handing it to a thread
  const auto run = HOT_PATH_HAS_AVX2 ? run_avx2<Body> : run_baseline<Body>;
  const int64_t chunk = std::max<int64_t>(1, kGrain / std::max<int64_t>(1, cost));
  if (threads < 2 || tasks < 2 * chunk) {
    for (int64_t task = 0; task < tasks; ++task) run(body, task);
    return;
  }
#pragma omp parallel for schedule(dynamic, chunk) num_threads(int(threads))
  for (int64_t task = 0; task < tasks; ++task) run(body, task);
}

template <class Body>
Error with_dtype(int64_t dtype, Body body) {
  switch (dtype) {
    case kFloat32: body(float{}); return nullptr;
    case kFloat16: body(Float16{}); return nullptr;
    case kBfloat16: body(Bfloat16{}); return nullptr;
  }
  return "unknown dtype";
}

}  // namespace hot_path
