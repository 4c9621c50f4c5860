// Writes to the paged KV cache.
#include "dispatch.h"

using namespace hot_path;

Error hot_path_reshape_and_cache(const StorePlan* plan, const void* key, const void* value, void* key_cache,
                                 void* value_cache, const int64_t* slots, Executor threads) {
  const StorePlan p = *plan;
  const PagedCache c = p.cache;
  for (int64_t token = 0; token < p.tokens; ++token)
    if (slots[token] >= c.blocks * c.block_size) return "slot_mapping names a slot outside the cache";
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int x = 16 / sizeof(T);
    // Neighbouring tokens share cache lines, so a task takes a block's worth of them.
    const int64_t runs = (p.tokens + c.block_size - 1) / c.block_size;
    const int64_t cost = 2 * c.head_size * std::min(p.tokens, c.block_size);
    parallel_for(runs * c.heads, cost, threads, [=](int64_t task) {
      const int64_t head = task % c.heads, first = task / c.heads * c.block_size;
      for (int64_t token = first; token < std::min(p.tokens, first + c.block_size); ++token) {
        if (slots[token] < 0) continue;  // padding
        const int64_t block = slots[token] / c.block_size, offset = slots[token] % c.block_size;
        const T* k = (const T*)key + token * p.key_stride + head * p.key_head_stride;
        const T* v = (const T*)value + token * p.value_stride + head * p.value_head_stride;
        T* k_to = (T*)key_cache + block * c.key_block_stride + head * c.head_size * c.block_size + offset * x;
        T* v_to = (T*)value_cache + block * c.value_block_stride + head * c.head_size * c.block_size + offset;
        for (int64_t d = 0; d < c.head_size; d += x) std::memcpy(k_to + d * c.block_size, k + d, 16);
        for (int64_t d = 0; d < c.head_size; ++d) v_to[d * c.block_size] = v[d];
      }
    });
  });
}

namespace {

void move_blocks(const BlockPlan& p, const void* source, void* target, const int64_t* pairs) {
  for (int64_t i = 0; i < p.pairs; ++i)
    std::memmove((char*)target + pairs[2 * i + 1] * p.block_bytes, (const char*)source + pairs[2 * i] * p.block_bytes,
                 p.block_bytes);
}

}  // namespace

Error hot_path_copy_blocks(const BlockPlan* plan, void* const* caches, uintptr_t count, const int64_t* pairs,
                           Executor threads) {
  if (const Error error = check_pairs(*plan, pairs)) return error;
  parallel_for(count, plan->pairs * plan->block_bytes / 16, threads,
               [=](int64_t i) { move_blocks(*plan, caches[i], caches[i], pairs); });
  return nullptr;
}

Error hot_path_swap_blocks(const BlockPlan* plan, const void* source, void* target, const int64_t* pairs, Executor) {
  if (const Error error = check_pairs(*plan, pairs)) return error;
  move_blocks(*plan, source, target, pairs);
  return nullptr;
}
