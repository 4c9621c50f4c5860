// Attention for a batch so small that the time is all waiting: a block takes only kShortPartition tokens, and asks for
// all their keys and values at once. Both paths use it, for 16-bit types.
#include "attention.cuh"

namespace hot_path {
namespace {

constexpr int kTile = 4, kTokens = kShortPartition, kOwned = kTokens / 8;

struct alignas(16) PerHead {
  float at[kTile];
};

// A block has a thread for each element of a head, rounded up to whole teams. For keys, a thread takes kOwned vectors
// of one token. For values it takes one element of all tokens, which is kOwned vectors too.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize, 3) attend_kernel(AttentionPlan p, Tensors<T> t, Tiling tiling) {
  __shared__ PerHead query[kMaxHeadSize], parts[kMaxHeadSize], logits[kTokens], weights[kTokens], largest;
  let_next_kernel_start();
  const Heads heads(tiling);
  const int thread = threadIdx.x, seq = blockIdx.y, begin = blockIdx.z * kTokens, size = p.cache.head_size;
  const int shift = __ffs(int(p.cache.block_size)) - 1, within = (1 << shift) - 1,
            start = heads.kv_head * size << shift;
  const int token = thread % kTokens, first = thread / kTokens * kTokens, d = min(thread, size - 1);

  const int length = t.lengths[seq];
  const auto look_up = [&](int at) {
    return begin + at < p.max_tokens ? t.tables[seq * p.table_stride + ((begin + at) >> shift)] : 0;
  };
  const uint32_t key_block = look_up(token);
  uint32_t value_blocks[kOwned];
#pragma unroll
  for (int j = 0; j < kOwned; ++j) value_blocks[j] = look_up(8 * j);
  T elements[kTile];
#pragma unroll
  for (int h = 0; h < kTile; ++h) elements[h] = t.query[seq * p.query_stride + heads.head(h) * p.query_head_stride + d];
  const int tokens = length - begin;
  const bool valid = length >= 0 && length <= p.max_tokens && (token >= tokens || key_block < p.cache.blocks);
  assert(valid && "a sequence's length or block_tables leads outside the cache");
  if (tokens <= 0) return;

  // Past the end of the sequence or of the head, loads read something harmless.
  const auto known = [&](uint32_t block) { return block < p.cache.blocks ? block : 0; };
  const T* key = t.keys + known(key_block) * p.cache.key_block_stride + start + ((begin + token) & within) * 8;
  Wide<T> keys[kOwned], values[kOwned];
#pragma unroll
  for (int j = 0; j < kOwned; ++j) {
    keys[j] = load_once(key + (min(first + 8 * j, size - 8) << shift));
    values[j] = load<8>(t.values + known(value_blocks[j]) * p.cache.value_block_stride + start + (d << shift) +
                        ((begin + 8 * j) & within));
  }
#pragma unroll
  for (int h = 0; h < kTile; ++h) query[thread].at[h] = thread < size ? widen(elements[h]) * p.scale : 0;
  __syncthreads();

  PerHead sums = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const PerHead factor = query[first + i];
#pragma unroll
    for (int h = 0; h < kTile; ++h) sums.at[h] += keys[i / 8][i % 8] * factor.at[h];
  }
  parts[thread] = sums;
  __syncthreads();

#pragma unroll 1
  for (int i = thread; i < kTokens * kTile; i += blockDim.x) {
    float logit = t.slopes ? t.slopes[heads.head(i % kTile)] * (i / kTile + 1 - tokens) : 0;
#pragma unroll
    for (int part = 0; part < kMaxHeadSize; part += kTokens)
      if (part < size) logit += parts[part + i / kTile].at[i % kTile];
    logits[i / kTile].at[i % kTile] = i / kTile < tokens ? logit : -INFINITY;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = thread; i < kTokens * kTile; i += blockDim.x) {
    float top = -INFINITY;
#pragma unroll
    for (int other = 0; other < kTokens; ++other) top = fmaxf(top, logits[other].at[i % kTile]);
    weights[i / kTile].at[i % kTile] = __expf(logits[i / kTile].at[i % kTile] - top);
    if (i < kTile) largest.at[i] = top;
  }
  __syncthreads();

  PerHead total = sums = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const PerHead weight = weights[i];
    const float value = i < tokens ? values[i / 8][i % 8] : 0;  // slots past the end may hold NaN
#pragma unroll
    for (int h = 0; h < kTile; ++h) sums.at[h] += value * weight.at[h], total.at[h] += weight.at[h];
  }
  int64_t slot = (seq * p.heads + heads.first) * p.partitions + blockIdx.z;
#pragma unroll
  for (int h = 0; h < kTile; ++h, slot += p.partitions) {
    if (h >= heads.count || thread >= size) return;
    narrow(t.partials[slot * size + thread], __fdividef(sums.at[h], total.at[h]));
    if (thread == 0) t.exp_sums[slot] = total.at[h], t.max_logits[slot] = largest.at[h];
  }
}

}  // namespace

template <class T>
Error attend_in_short_partitions(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  const Tiling tiling(p, kTile);
  return launch(attend_kernel<T>, tiling.grid(p), threads_for(p.cache.head_size, kMaxHeadSize), stream, p, t, tiling);
}

template Error attend_in_short_partitions(const AttentionPlan&, const Tensors<__half>&, Executor);
template Error attend_in_short_partitions(const AttentionPlan&, const Tensors<Bfloat16>&, Executor);

}  // namespace hot_path
