// The C interface of libhot_path.so, which the CPU and the CUDA sources both implement.
//
// Each op takes a plan, pointers to data and an executor. The pack's Python validates shapes, strides and types, and
// packs the plan; its fields come in the order given here. Strides count elements. Only the values
// inside index tensors are left for the kernels to check.
#pragma once

#include <stdint.h>

namespace hot_path {

using Error = const char*;   // null on success
using Executor = uintptr_t;  // CPU: the number of threads. CUDA: the stream.

enum Dtype : int64_t { kFloat32, kFloat16, kBfloat16 };

constexpr int kPartition = 512;  // tokens; vLLM sizes the scratch tensors of paged_attention_v2 by it
constexpr int kShortPartition = 32;
constexpr int kMaxHeadSize = 256;
constexpr int kChunk = 16;  // tokens that the delta rule takes at once in a prefill
constexpr int kMaxKeySize = 128, kMaxValueSize = 256, kMaxConvWidth = 8;
constexpr int kMaxColumns = 4096;  // of a tile of scores
constexpr int kMaxProjected = 4;   // tokens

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
  int64_t table_stride, max_tokens, partitions;  // with 0 partitions, sequences are not split
  // A GPU cuts a sequence into at least about this many partitions. With 0, each has kShortPartition tokens.
  int64_t splits;
  int64_t may_keep_pace;  // whether that many are enough for a batch of equal sequences: see cuda/attention.cuh
  PagedCache cache;
  float scale;
};

struct TopkPlan {
  int64_t device, dtype, tokens, experts, k, stride;
};

struct BlockPlan {
  int64_t device, pairs, block_bytes, source_blocks, target_blocks;
};

// The weights are [width, depth].
struct ProjectPlan {
  int64_t device, dtype, tokens, width, depth, out_stride, x_stride;
};

// Weights are gate_up [experts, 2 * size, hidden] and down [experts, hidden, size]. A pair is a token and one of its k
// experts; pairs are numbered token * k + rank.
struct ExpertsPlan {
  int64_t device, dtype, tokens, k, experts, hidden, size, x_stride;
};

// A row of the table that hot_path/spans.py makes.
struct Span {
  int32_t start, length, source, target, first_chunk;
};

struct DeltaPlan {
  int64_t device, dtype, key_heads, heads, key_size, value_size, channels, width;
  int64_t out_stride, qkv_stride, z_stride, b_stride, a_stride;
  int64_t slots, history_stride, state_stride;
  int64_t sequences, chunks;  // in a decode, each row is a sequence and a chunk
  float epsilon;
};

// hot_path/delta_rule.py describes the tensors. A decode has `slots`, and a prefill `spans` and `work`.
template <class T>
struct DeltaTensors {
  T* out;
  const T *qkv, *z, *b, *a, *conv;
  const float *a_log, *dt_bias;
  const T* norm;
  float *history, *state;
  const int32_t* slots;
  const Span* spans;
  T* mixed;     // scratch: qkv after the convolution
  float* work;  // scratch: for each chunk and head, kChunk * (2 * kChunk + 4 + value_size)
};

// Scores are [KV heads, tokens, group, columns]. The first token comes `lead` places after the first column's.
struct ScoresPlan {
  int64_t device, dtype, kv_heads, tokens, group, columns, lead, window;
  int64_t shift_head_stride, shift_stride, state_stride;
  float shift_unit;  // a score holds its row's shift times this, on top of its true value
};

// `tokens` new tokens of one sequence, after `cached` in the paged cache. Each of the four has [tokens, heads, size].
struct PrefillPlan {
  int64_t device, dtype, tokens, cached, heads;
  RowStrides out, query, key, value;
  PagedCache cache;
  int64_t splits, split_tokens;  // the cached tokens are cut into parts of this length, a multiple of the block size
  float scale;
};

// A call of one of the ops below, less its executor. Each argument has the size of a pointer.
struct Launch {
  uintptr_t op, count, arguments[8];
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

hot_path::Error hot_path_project(const hot_path::ProjectPlan*, void* out, const void* x, const void* weight,
                                 hot_path::Executor);
// With `shared`, logits have a column past plan.experts, and the results one past plan.k.
hot_path::Error hot_path_route_experts(const hot_path::TopkPlan*, float* weights, int32_t* ids, const void* logits,
                                       uintptr_t shared, hot_path::Executor);
// Reads an expert's weights once for each pair. `inner` is scratch, [pairs, size]. `out` may be `x`.
hot_path::Error hot_path_direct_experts(const hot_path::ExpertsPlan*, void* out, void* inner, const void* x,
                                        const void* gate_up, const void* down, const float* weights, const int32_t* ids,
                                        hot_path::Executor);
// Adds up each token's weighted results. A pair's is the row places[pair] of `results`, or without places, the row
// pair.
hot_path::Error hot_path_sum_experts(const hot_path::ExpertsPlan*, void* out, const void* results, const float* weights,
                                     const int64_t* places, hot_path::Executor);
hot_path::Error hot_path_delta_rule(const hot_path::DeltaPlan*, const hot_path::DeltaTensors<void>*,
                                    hot_path::Executor);
// Turns each row of scores into its softmax. `state` holds three floats for each row: the largest score and the sum of
// weights over all tiles so far, and this tile's share of that sum. `shifts` and `slopes` may be null.
hot_path::Error hot_path_weigh_scores(const hot_path::ScoresPlan*, void* scores, float* state, const void* shifts,
                                      const float* slopes, hot_path::Executor);

// Makes the calls in order. After an error, `*at` says which one failed.
hot_path::Error hot_path_launch_all(const hot_path::Launch*, uintptr_t count, uintptr_t* at, hot_path::Executor);

// GPUs only. Sets each row's shift to what would bring its largest score to zero.
hot_path::Error hot_path_shift_scores(const hot_path::ScoresPlan*, const void* scores, void* shifts,
                                      hot_path::Executor);

// These two are in libhot_path_hopper.so, for 16-bit types. With several splits, `work` is scratch of
// splits * tokens * heads * (head_size + 1).
hot_path::Error hot_path_prefill_attention(const hot_path::PrefillPlan*, void* out, const void* query, const void* key,
                                           const void* value, const void* key_cache, const void* value_cache,
                                           const int32_t* table, float* work, hot_path::Executor);
// Writes each pair's row of `results`. `inner` is scratch, [pairs, size], and so is `work`, [4 * pairs + 1].
hot_path::Error hot_path_grouped_experts(const hot_path::ExpertsPlan*, void* results, void* inner, int32_t* work,
                                         const void* x, const void* gate_up, const void* down, const int32_t* ids,
                                         hot_path::Executor);
}
#pragma GCC visibility pop

namespace hot_path {

template <class... Words>
Error call_op(uintptr_t op, Words... words) {
  return reinterpret_cast<Error (*)(Words...)>(op)(words...);
}

inline Error launch_all(const Launch* launches, uintptr_t count, uintptr_t& at, Executor e) {
  for (at = 0; at < count; ++at) {
    const uintptr_t op = launches[at].op, *a = launches[at].arguments;
    Error error = "no op takes this number of arguments";
    switch (launches[at].count) {
      case 2: error = call_op(op, a[0], a[1], e); break;
      case 4: error = call_op(op, a[0], a[1], a[2], a[3], e); break;
      case 5: error = call_op(op, a[0], a[1], a[2], a[3], a[4], e); break;
      case 8: error = call_op(op, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], e); break;
    }
    if (error) return error;
  }
  return nullptr;
}

inline Error check_pairs(const BlockPlan& plan, const int64_t* pairs) {
  for (int64_t i = 0; i < plan.pairs; ++i) {
    const int64_t from = pairs[2 * i], to = pairs[2 * i + 1];
    if (from < 0 || from >= plan.source_blocks || to < 0 || to >= plan.target_blocks)
      return "block_mapping names a block outside the cache";
  }
  return nullptr;
}

template <class T>
DeltaTensors<T> typed(const DeltaTensors<void>& t) {
  return {(T*)t.out,        (const T*)t.qkv, (const T*)t.z, (const T*)t.b,    (const T*)t.a,
          (const T*)t.conv, t.a_log,         t.dt_bias,     (const T*)t.norm, t.history,
          t.state,          t.slots,         t.spans,       (T*)t.mixed,      t.work};
}

}  // namespace hot_path
