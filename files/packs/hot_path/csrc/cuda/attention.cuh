// What the attention kernels share.
//
// A block attends to one partition at a time, for a tile of query heads that share a KV head, so the cache is read once
// for all of them. Where a sequence has several partitions, attention.cu merges their results.
#pragma once

#include "device.cuh"

namespace hot_path {

template <class T>
struct Tensors {
  T* out;
  float *exp_sums, *max_logits;
  T* partials;
  const T *query, *keys, *values;
  const int32_t *tables, *lengths;
  const float* slopes;
};

template <class T>
Error attend_portably(const AttentionPlan&, const Tensors<T>&, Executor stream);
template <class T>
Error attend_in_short_partitions(const AttentionPlan&, const Tensors<T>&, Executor stream);
template <class T>
Error attend_on_tensor_cores(const AttentionPlan&, const Tensors<T>&, Executor stream);

// How query heads are shared out. blockIdx is (tile, sequence, partition): the tiles of one KV head run side by side,
// and so share it in L2, and the partitions that few sequences need come last.
struct Tiling {
  int group, size;
  Divisor per_group;

  Tiling(const AttentionPlan& p, int size)
      : group(p.heads / p.cache.heads), size(size), per_group(ceil_div(group, size)) {}

  dim3 grid(const AttentionPlan& p) const {
    return dim3(p.cache.heads * per_group.value, p.seqs, p.partitions ? p.partitions : 1);
  }
};

// This block's query heads, [first, first + count).
struct Heads {
  int kv_head, first, count;

  HOT_PATH_INLINE Heads(const Tiling& tiling) {
    kv_head = blockIdx.x / tiling.per_group;
    first = kv_head * tiling.group + blockIdx.x % tiling.per_group * tiling.size;
    count = min(tiling.size, (kv_head + 1) * tiling.group - first);
  }

  // Heads past the end of a tile repeat its last one, and are never written.
  HOT_PATH_INLINE int head(int h) const { return first + min(h, count - 1); }
};

// Whether a sequence is no longer than the others of a batch that the GPU runs all at once. Its `splits` partitions
// then end with theirs, however long they are. Every thread of the block must call it.
HOT_PATH_INLINE bool keeps_pace(const AttentionPlan& p, const int32_t* lengths, int length) {
  if (!p.may_keep_pace || p.seqs == 1) return p.may_keep_pace;
  uint32_t total = 0;
#pragma unroll 1
  for (int seq = threadIdx.x % kTeam; seq < p.seqs; seq += kTeam) total += lengths[seq];
  total = team_reduce(total, Sum());
  return length * p.seqs <= total + total / 8;
}

// The tokens in each partition of a sequence: whole blocks, and few enough for a small batch to occupy the whole GPU.
// A sequence that would end late is cut finer, as far as there are partitions.
HOT_PATH_INLINE int partition_size(const AttentionPlan& p, unsigned length, bool in_pace) {
  const unsigned unit = max(64, int(p.cache.block_size)), most = max(int(p.partitions), 1);
  const unsigned fine = in_pace ? 0 : (length + kPartition - 1) / kPartition;
  const unsigned parts = min(max(unsigned(p.splits), fine), most);
  return (max((length + parts - 1) / parts, 1u) + unit - 1) & ~(unit - 1);
}

// The blocks past these write nothing. An empty sequence has one, whose result is zero.
HOT_PATH_INLINE int partitions_in_use(unsigned length, unsigned size) { return max((length + size - 1) / size, 1u); }

// Where this block's mean for a head goes: to the output if it had the `whole` sequence, or else to the merge. The
// `leader` among the callers also gives that the mean's weight.
template <class T>
HOT_PATH_INLINE T* place_result(const AttentionPlan& p, const Tensors<T>& t, bool whole, int64_t head, float total,
                                float largest, bool leader) {
  const int64_t seq = blockIdx.y, slot = (seq * p.heads + head) * p.partitions + blockIdx.z;
  if (whole) return t.out + seq * p.out_stride + head * p.out_head_stride;
  if (leader) t.exp_sums[slot] = total, t.max_logits[slot] = largest;
  return t.partials + slot * p.cache.head_size;
}

}  // namespace hot_path
