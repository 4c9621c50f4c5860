// Just enough CUDA to run hot_path's portable kernels under g++, so that a machine without a GPU tests their logic.
// Blocks run one after another. A block's threads are coroutines that take turns from one barrier to the next, forwards
// in even blocks and backwards in odd ones, so a missing barrier gives wrong numbers. Nothing here knows a warp.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline dim3 threadIdx, blockIdx, blockDim;

using std::max, std::min;
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDivergentBarrier };
enum cudaMemcpyKind { cudaMemcpyDefault };
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "only some threads reached a barrier";
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return std::memmove(to, from, bytes), cudaSuccess;
}

namespace emulation {

constexpr unsigned kMostThreads = 1024;
struct Thread {
  jmp_buf resume;  // switching by ucontext would cost a system call each time
  bool created, finished;
  alignas(16) char stack[1 << 16];
};
inline Thread threads[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;

inline void yield() {
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void serve() {
  for (;; yield()) kernel(), threads[threadIdx.x].finished = true;
}

__attribute__((noinline)) inline void advance(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.created, true)) _longjmp(thread.resume, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

inline bool run_block(bool backwards) {
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].finished = false;
  for (unsigned finished = 0; finished < blockDim.x;) {
    if (finished) {
      for (Thread& thread : threads) thread.created = false;
      return false;
    }
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = backwards ? blockDim.x - 1 - i : i;
      advance(threads[threadIdx.x]);
      finished += threads[threadIdx.x].finished;
    }
  }
  return true;
}

template <class... Parameters, size_t... I>
void call(void (*function)(Parameters...), void** arguments, std::index_sequence<I...>) {
  function(*static_cast<Parameters*>(arguments[I])...);
}

}  // namespace emulation

inline void __syncthreads() { emulation::yield(); }

template <class... Parameters>
cudaError_t launch_typed(void (*function)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t,
                         cudaStream_t) {
  if (block.x == 0 || block.x > emulation::kMostThreads || grid.y > 65535 || grid.z > 65535)
    return cudaErrorInvalidConfiguration;
  emulation::kernel = [=] { emulation::call(function, arguments, std::index_sequence_for<Parameters...>()); };
  blockDim = block;
  unsigned count = 0;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
        if (!emulation::run_block(count++ % 2)) return cudaErrorDivergentBarrier;
  return cudaSuccess;
}

// The real call erases the kernel's type, which is needed here. Its one caller has it in a variable named `kernel`.
#define cudaLaunchKernel(erased, ...) launch_typed(kernel, __VA_ARGS__)
