// What the attention kernels share.
//
// A block attends to one partition at a time, for a tile of query heads that share a KV head, so the cache is read once
// for all of them. Either one block walks a whole sequence, or each partition has its own and attention.cu merges them.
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

// How query heads are shared out. blockIdx is (tile, partition, sequence): the tiles of one KV head run side by side,
// and so share it in L2.
struct Tiling {
  int group, size;
  Divisor per_group;

  Tiling(const AttentionPlan& p, int size)
      : group(p.heads / p.cache.heads), size(size), per_group(ceil_div(group, size)) {}

  dim3 grid(const AttentionPlan& p) const {
    return dim3(p.cache.heads * per_group.value, p.partitions ? p.partitions : 1, p.seqs);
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

// The tokens in each partition of a sequence: whole blocks, and few enough for a small batch to occupy the whole GPU.
HOT_PATH_INLINE int partition_size(const AttentionPlan& p, int length) {
  const unsigned unit = max(64, int(p.cache.block_size)), even = (length + unsigned(p.splits) - 1) / unsigned(p.splits);
  return min(unsigned(kPartition), (max(even, 1u) + unit - 1) & ~(unit - 1));
}

// Where a partition's blocks start in each cache, for one KV head. Past the sequence's end it is block 0.
struct BlockOffsets {
  int64_t keys[kPartition / 8], values[kPartition / 8];
};

// One block's share of the work: the tokens [begin, end) for its heads.
template <class T>
struct Share {
  const AttentionPlan& p;
  const Tensors<T>& t;
  const Heads heads;
  int seq, block_shift, length, begin, end;
  int32_t entry;  // this thread's in the block table, loaded ahead
  bool valid;

  HOT_PATH_INLINE Share(const AttentionPlan& p, const Tensors<T>& t, const Tiling& tiling) : p(p), t(t), heads(tiling) {
    seq = blockIdx.z;
    block_shift = __ffs(int(p.cache.block_size)) - 1;
    length = t.lengths[seq];
    const int likely_begin = blockIdx.y * partition_size(p, p.max_tokens);
    look_up(likely_begin);
    valid = length >= 0 && length <= p.max_tokens;
    const int size = partition_size(p, length);
    begin = blockIdx.y * size;
    end = !valid ? 0 : p.partitions ? min(length, begin + size) : length;
    if (begin != likely_begin && begin < end) look_up(begin);
  }

  HOT_PATH_INLINE const T* query(int h) const {
    return t.query + seq * p.query_stride + heads.head(h) * p.query_head_stride;
  }
  HOT_PATH_INLINE float slope(int h) const { return t.slopes ? t.slopes[heads.head(h)] : 0; }

  // Does not depend on the length, so both come in one trip to memory.
  HOT_PATH_INLINE void look_up(int first) {
    const int token = threadIdx.x << block_shift;
    const bool exists = token < kPartition && first + token < p.max_tokens;
    entry = exists ? t.tables[seq * p.table_stride + ((first + token) >> block_shift)] : 0;
  }

  // A barrier must come before it, if `offsets` is in use, and after it.
  HOT_PATH_INLINE void locate(int first, BlockOffsets& offsets) {
    const int token = threadIdx.x << block_shift;
    if (token >= kPartition) return;
    const bool used = first + token < end, known = entry >= 0 && entry < p.cache.blocks;
    valid &= known || !used;
    const int64_t block = used && known ? entry : 0, start = heads.kv_head * int(p.cache.head_size) << block_shift;
    offsets.keys[threadIdx.x] = block * p.cache.key_block_stride + start;
    offsets.values[threadIdx.x] = block * p.cache.value_block_stride + start;
    if (first + kPartition < end) look_up(first + kPartition);
  }

  // A small partition keeps few threads busy, and those would fetch it a piece at a time. So all ask for it at once.
  HOT_PATH_INLINE void prefetch_if_small(const BlockOffsets& offsets) const {
#if HOT_PATH_SM >= 800
    constexpr int kSmall = 128, kLine = 64 / sizeof(T);
    if (end - begin > kSmall) return;
    const int elements = int(p.cache.head_size) << block_shift;
    for (int block = threadIdx.x / 64; block << block_shift < end - begin; block += blockDim.x / 64) {
      for (int at = threadIdx.x % 64 * kLine; at < elements; at += 64 * kLine) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(t.keys + offsets.keys[block] + at));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(t.values + offsets.values[block] + at));
      }
    }
#endif
  }

  // Whether the block has a result. Without partitions an empty sequence has one, of zeros.
  HOT_PATH_INLINE bool finish() const {
    assert(valid && "a sequence's length or block_tables leads outside the cache");
    return !p.partitions || begin < end;
  }

  HOT_PATH_INLINE void write(int h, int d, float sum, float total, float largest) const {
    const int64_t head = heads.first + h, slot = (seq * p.heads + head) * p.partitions + blockIdx.y;
    T* to =
        p.partitions ? t.partials + slot * p.cache.head_size : t.out + seq * p.out_stride + head * p.out_head_stride;
    narrow(to[d], begin < end ? __fdividef(sum, total) : 0.f);
    if (p.partitions && d == 0) t.exp_sums[slot] = total, t.max_logits[slot] = largest;
  }
};

// Feeds `count` batches of N vectors to consume(index, batch). Meanwhile fetch(index, batch) loads the next one.
template <class T, int N>
struct Pipeline {
  using Batch = Wide<T>[N];
  Batch batches[2];

  template <class Fetch>
  HOT_PATH_INLINE void start(int count, Fetch fetch) {
    if (count > 0) fetch(0, batches[0]);
    if (count > 1) fetch(1, batches[1]);
  }

  template <class Fetch, class Consume>
  HOT_PATH_INLINE void finish(int count, Fetch fetch, Consume consume) {
#pragma unroll 1
    for (int index = 0; index < count; index += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (index + i < count) consume(index + i, batches[i]);
        if (index + i + 2 < count) fetch(index + i + 2, batches[i]);
      }
    }
  }
};

}  // namespace hot_path
