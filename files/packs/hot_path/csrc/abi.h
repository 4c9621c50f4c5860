// The C interface of libhot_path.so, which the CPU and the CUDA sources both implement.
//
// Each op takes a plan, pointers to data and an executor. hot_path/plans.py validates shapes, strides and types, and
// packs the plan; its fields come in the order given here. Strides count elements. Only the values
// inside index tensors are left for the kernels to check.
#pragma once

#include <stdint.h>

namespace hot_path {

using Error = const char*;   // null on success
using Executor = uintptr_t;  // CPU: the number of threads. CUDA: the stream.

enum Dtype : int64_t { kFloat32, kFloat16, kBfloat16 };

constexpr int kPartition = 512;  // tokens; vLLM sizes the scratch tensors of paged_attention_v2 by it
constexpr int kMaxHeadSize = 256;

// Row r of a tensor starts at (r / RowPlan::inner) * outer + (r % RowPlan::inner) * inner.
struct RowStrides {
  int64_t outer, inner;
};

struct RowPlan {
  int64_t device, dtype, rows, inner, width;
  RowStrides a, b;  // of the first and the second tensor argument
  float epsilon;
};

struct RotaryPlan {
  int64_t device, dtype, tokens, query_heads, key_heads, head_size, rotary_dim, max_position, neox;
  int64_t query_stride, query_head_stride, key_stride, key_head_stride;
};

// Keys are [blocks, heads, head_size / x, block_size, x], where x elements make 16 bytes.
// Values are [blocks, heads, head_size, block_size].
struct PagedCache {
  int64_t blocks, heads, head_size, block_size, key_block_stride, value_block_stride;
};

struct StorePlan {
  int64_t device, dtype, tokens, key_stride, key_head_stride, value_stride, value_head_stride;
  PagedCache cache;
};

struct AttentionPlan {
  int64_t device, dtype, seqs, heads, query_stride, query_head_stride, out_stride, out_head_stride;
  int64_t table_stride, max_tokens, partitions;  // partitions is 0 for V1
  PagedCache cache;
  float scale;
};

struct TopkPlan {
  int64_t device, dtype, tokens, experts, k, stride;
};

struct BlockPlan {
  int64_t device, pairs, block_bytes, source_blocks, target_blocks;
};

}  // namespace hot_path

#pragma GCC visibility push(default)
extern "C" {
const char* hot_path_device();   // "cpu" or "cuda"
const char* hot_path_variant();  // the code path in use, for the record

hot_path::Error hot_path_rms_norm(const hot_path::RowPlan*, void* out, const void* input, const void* weight,
                                  hot_path::Executor);
hot_path::Error hot_path_fused_add_rms_norm(const hot_path::RowPlan*, void* input, void* residual, const void* weight,
                                            hot_path::Executor);
hot_path::Error hot_path_silu_and_mul(const hot_path::RowPlan*, void* out, const void* input, hot_path::Executor);
hot_path::Error hot_path_rotary_embedding(const hot_path::RotaryPlan*, const int64_t* positions, void* query, void* key,
                                          const void* cos_sin, hot_path::Executor);
hot_path::Error hot_path_reshape_and_cache(const hot_path::StorePlan*, const void* key, const void* value,
                                           void* key_cache, void* value_cache, const int64_t* slots,
                                           hot_path::Executor);
hot_path::Error hot_path_topk_softmax(const hot_path::TopkPlan*, float* weights, int32_t* ids, int32_t* source_rows,
                                      const void* logits, hot_path::Executor);
// V1 passes null for exp_sums, max_logits and partials. slopes is null without ALiBi.
hot_path::Error hot_path_paged_attention(const hot_path::AttentionPlan*, void* out, float* exp_sums, float* max_logits,
                                         void* partials, const void* query, const void* key_cache,
                                         const void* value_cache, const int32_t* tables, const int32_t* lengths,
                                         const float* slopes, hot_path::Executor);
// `caches` is a host array. `pairs` is on the caches' device for a copy, and on the host for a swap.
hot_path::Error hot_path_copy_blocks(const hot_path::BlockPlan*, void* const* caches, uintptr_t count,
                                     const int64_t* pairs, hot_path::Executor);
hot_path::Error hot_path_swap_blocks(const hot_path::BlockPlan*, const void* source, void* target, const int64_t* pairs,
                                     hot_path::Executor);
}
#pragma GCC visibility pop

namespace hot_path {

inline Error check_pairs(const BlockPlan& plan, const int64_t* pairs) {
  for (int64_t i = 0; i < plan.pairs; ++i) {
    const int64_t from = pairs[2 * i], to = pairs[2 * i + 1];
    if (from < 0 || from >= plan.source_blocks || to < 0 || to >= plan.target_blocks)
      return "block_mapping names a block outside the cache";
  }
  return nullptr;
}

}  // namespace hot_path
