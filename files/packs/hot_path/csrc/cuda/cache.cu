// Writes to the paged KV cache.
#include "device.cuh"

using namespace hot_path;

namespace {

constexpr int kRun = 16;  // tokens a block stores: the usual block size
constexpr int kThreads = 128;

// Neighbouring threads take the same N elements of neighbouring tokens, which are neighbours in both caches.
template <class T, int N>
__global__ void store_kernel(StorePlan p, Divisor blocks_per_run, Divisor head_size, const T* key, const T* value,
                             T* key_cache, T* value_cache, const int64_t* slots) {
  constexpr int x = 16 / sizeof(T);
  const PagedCache c = p.cache;
  const int64_t token = int64_t(blockIdx.x / blocks_per_run) * kRun + threadIdx.x % kRun;
  const unsigned element = (blockIdx.x % blocks_per_run * (kThreads / kRun) + threadIdx.x / kRun) * N;
  const unsigned head = element / head_size, d = element % head_size, size = c.block_size;
  if (token >= p.tokens || head >= c.heads) return;
  const int64_t slot = slots[token];
  const Vector<T, N> k = load<N>(key + token * p.key_stride + head * p.key_head_stride + d);
  const Vector<T, N> v = load<N>(value + token * p.value_stride + head * p.value_head_stride + d);
  const int64_t block = slot >> (__ffs(size) - 1);
  const unsigned offset = slot & (size - 1);
  if (slot >= 0 && block < c.blocks) {  // a negative slot is padding
    store(key_cache + block * c.key_block_stride + element / x * x * size + offset * x + element % x, k);
    T* to = value_cache + block * c.value_block_stride + element * size + offset;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i * size] = v.element(i);
  }
  assert(block < c.blocks && "slot_mapping names a slot outside the cache");
}

// Passed by value: nothing is allocated or uploaded, so a CUDA graph can hold the launch.
struct Caches {
  static constexpr unsigned kMost = 128;
  uint4* at[kMost];
};

__global__ void copy_blocks_kernel(BlockPlan p, Caches caches, const int64_t* pairs) {
  const int64_t from = pairs[2 * blockIdx.x], to = pairs[2 * blockIdx.x + 1], size = p.block_bytes / 16;
  const bool valid = from >= 0 && from < p.source_blocks && to >= 0 && to < p.target_blocks;
  assert(valid && "block_mapping names a block outside the cache");
  uint4* cache = caches.at[blockIdx.y];
  for (int64_t i = threadIdx.x; valid && i < size; i += blockDim.x) cache[to * size + i] = cache[from * size + i];
}

#if HOT_PATH_NVIDIA && CUDART_VERSION >= 11000
#define HOT_PATH_SWAP_KERNEL

struct Pairs {
  static constexpr unsigned kMost = 64;
  int64_t from[kMost], to[kMost];
};

// Reads or writes pinned host memory directly. A transfer for each scattered block leaves the bus mostly idle.
__global__ void swap_blocks_kernel(const uint4* source, uint4* target, int64_t size, Pairs pairs) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < size) target[pairs.to[blockIdx.y] * size + i] = source[pairs.from[blockIdx.y] * size + i];
}

bool reachable(const cudaPointerAttributes& memory) {
  return memory.type != cudaMemoryTypeUnregistered && memory.devicePointer && aligned({memory.devicePointer});
}

Error swap_by_kernel(const BlockPlan& p, const void* source, void* target, const int64_t* pairs, Executor stream) {
  const int64_t size = p.block_bytes / 16;
  for (int64_t done = 0; done < p.pairs;) {
    Pairs batch = {};
    unsigned held = 0;
    for (; held < Pairs::kMost && done < p.pairs; ++held, ++done)
      batch.from[held] = pairs[2 * done], batch.to[held] = pairs[2 * done + 1];
    const dim3 grid(ceil_div(size, kThreads), held);
    if (const Error error =
            launch(swap_blocks_kernel, grid, kThreads, stream, (const uint4*)source, (uint4*)target, size, batch))
      return error;
  }
  return nullptr;
}
#endif

}  // namespace

Error hot_path_reshape_and_cache(const StorePlan* plan, const void* key, const void* value, void* key_cache,
                                 void* value_cache, const int64_t* slots, Executor stream) {
  const StorePlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    const auto counts = {p.key_stride, p.key_head_stride, p.value_stride, p.value_head_stride};
    return with_width<T>({key, value, key_cache}, counts, [&](auto width) {
      constexpr int N = decltype(width)::value;
      const unsigned per_run = ceil_div(p.cache.heads * p.cache.head_size / N, kThreads / kRun);
      return launch(store_kernel<T, N>, dim3(ceil_div(p.tokens, kRun) * per_run), kThreads, stream, p, per_run,
                    p.cache.head_size, (const T*)key, (const T*)value, (T*)key_cache, (T*)value_cache, slots);
    });
  });
}

Error hot_path_copy_blocks(const BlockPlan* plan, void* const* caches, uintptr_t count, const int64_t* pairs,
                           Executor stream) {
  for (uintptr_t i = 0; i < count; ++i)
    if (!aligned({caches[i]})) return "a cache does not start on a multiple of 16 bytes";
  return on_device(plan->device, [&]() -> Error {
    for (uintptr_t done = 0; done < count;) {
      Caches batch = {};
      unsigned held = 0;
      while (held < Caches::kMost && done < count) batch.at[held++] = (uint4*)caches[done++];
      const unsigned threads = threads_for(plan->block_bytes / 16, kMaxThreads);
      if (const Error error = launch(copy_blocks_kernel, dim3(plan->pairs, held), threads, stream, *plan, batch, pairs))
        return error;
    }
    return nullptr;
  });
}

Error hot_path_swap_blocks(const BlockPlan* plan, const void* source, void* target, const int64_t* pairs,
                           Executor stream) {
  if (const Error error = check_pairs(*plan, pairs)) return error;
  return on_device(plan->device, [&]() -> Error {
    const int64_t bytes = plan->block_bytes;
    if (plan->pairs == 0 || bytes == 0) return nullptr;
#ifdef HOT_PATH_SWAP_KERNEL
    cudaPointerAttributes read, written;
    if (const Error error = describe(cudaPointerGetAttributes(&read, source))) return error;
    if (const Error error = describe(cudaPointerGetAttributes(&written, target))) return error;
    if (reachable(read) && reachable(written) && source != target && bytes % 16 == 0)
      return swap_by_kernel(*plan, read.devicePointer, written.devicePointer, pairs, stream);
#endif
    for (int64_t i = 0, run; i < plan->pairs; i += run) {
      // Consecutive blocks go in one transfer, unless they might overlap.
      const int64_t from = pairs[2 * i], to = pairs[2 * i + 1], most = source == target ? 1 : plan->pairs - i;
      for (run = 1; run < most && pairs[2 * (i + run)] == from + run && pairs[2 * (i + run) + 1] == to + run;) ++run;
      const cudaError_t status = cudaMemcpyAsync((char*)target + to * bytes, (const char*)source + from * bytes,
                                                 run * bytes, cudaMemcpyDefault, cudaStream_t(stream));
      if (status != cudaSuccess) return describe(status);
    }
    return nullptr;
  });
}
