// Decode attention over the paged cache. Both versions attend to one partition at a time and merge the results:
// V1 within one task for each head, V2 across tasks.
#include <cmath>

#include "dispatch.h"

using namespace hot_path;

namespace {

// A softmax-weighted mean of values, with what it takes to merge it with another.
struct Mean {
  float largest = -INFINITY, total = 0;
  Floats values[kMaxHeadSize / kLanes] = {};

  template <class T>
  void merge(float other_largest, float other_total, const T* other, int64_t head_size) {
    const float top = std::max(largest, other_largest);
    const float mine = total * std::exp(largest - top), theirs = other_total * std::exp(other_largest - top);
    largest = top;
    total = mine + theirs;
    for (int64_t d = 0; d < head_size; d += kLanes)
      values[d / kLanes] = values[d / kLanes] * (mine / total) + load(other + d) * (theirs / total);
  }

  template <class T>
  void write(T* out, int64_t head_size) const {
    for (int64_t d = 0; d < head_size; d += kLanes) store(out + d, values[d / kLanes]);
  }
};

// One query head of one sequence. Tokens go in groups of kLanes, which never straddle a block.
template <class T>
struct Head {
  static constexpr int x = 16 / sizeof(T);
  PagedCache cache;
  const T *keys, *values;  // at this head's place in block 0
  const int32_t* table;
  int length;
  float slope;
  Floats query[kMaxHeadSize / x];  // scaled; each x elements repeated to fill a vector, as the keys' layout has them

  void set_query(const T* from, float scale) {
    for (int d = 0; d < cache.head_size; d += kLanes) {
      const Floats q = load(from + d) * scale;
      for (int part = 0; part < kLanes / x; ++part)
        for (int lane = 0; lane < kLanes; ++lane) query[d / x + part][lane] = q[part * x + lane % x];
    }
  }

  Floats logits(int token) const {
    const int size = cache.block_size;
    const T* k = keys + table[token / size] * cache.key_block_stride + token % size * x;
    Floats products[x] = {};
    for (int chunk = 0; chunk < cache.head_size / x; ++chunk, k += size * x)
      for (int i = 0; i < x; ++i) products[i] += query[chunk] * load(k + i * kLanes);
    Floats result{};
    for (int t = 0; t < kLanes; ++t) {
      float dot = slope * (token + t - length + 1);
      for (int i = t * x; i < (t + 1) * x; ++i) dot += products[i / kLanes][i % kLanes];
      result[t] = dot;
    }
    return select(lanes_below(length - token), result, splat(-INFINITY));
  }

  void attend(int first, Mean& mean) const {
    const int groups = (std::min(length - first, kPartition) + kLanes - 1) / kLanes, size = cache.block_size;
    Floats weights[kPartition / kLanes], tops = splat(-INFINITY), terms{};
    const T* rows[kPartition / kLanes];
    for (int g = 0; g < groups; ++g) {
      const int token = first + g * kLanes;
      weights[g] = logits(token);
      tops = select(weights[g] > tops, weights[g], tops);
      rows[g] = values + table[token / size] * cache.value_block_stride + token % size;
    }
    float largest = -INFINITY;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, float(tops[lane]));
    for (int g = 0; g < groups; ++g) terms += weights[g] = exp_nonpositive(weights[g] - largest);
    const float total = sum(terms);

    // Slots past the end may hold NaN, so a weight of zero is not enough to leave them out.
    const int last = groups - 1;
    const Ints live = lanes_below(length - first - last * kLanes);
    float result[kMaxHeadSize];
    for (int d = 0; d < cache.head_size; d += kLanes) {
      Floats sums[kLanes];
      for (int i = 0; i < kLanes; ++i)
        sums[i] = weights[last] * select(live, load(rows[last] + (d + i) * size), Floats{});
      for (int g = 0; g < last; ++g)
        for (int i = 0; i < kLanes; ++i) sums[i] += weights[g] * load(rows[g] + (d + i) * size);
      for (int i = 0; i < kLanes; ++i) result[d + i] = sum(sums[i]) / total;
    }
    mean.merge(largest, total, result, cache.head_size);
  }
};

}  // namespace

Error hot_path_paged_attention(const AttentionPlan* plan, void* out, float* exp_sums, float* max_logits, void* partials,
                               const void* query, const void* key_cache, const void* value_cache, const int32_t* tables,
                               const int32_t* lengths, const float* slopes, Executor threads) {
  const AttentionPlan p = *plan;
  const PagedCache c = p.cache;
  int64_t longest = 0;
  for (int64_t seq = 0; seq < p.seqs; ++seq) {
    if (lengths[seq] < 0 || lengths[seq] > p.max_tokens)
      return "a sequence's length is negative, or more than block_tables or the partitions hold";
    longest = std::max<int64_t>(longest, lengths[seq]);
    for (int64_t i = 0; i * c.block_size < lengths[seq]; ++i) {
      const int32_t block = tables[seq * p.table_stride + i];
      if (block < 0 || block >= c.blocks) return "block_tables names a block outside the cache";
    }
  }
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto out_of = [=](int64_t row) {
      return (T*)out + row / p.heads * p.out_stride + row % p.heads * p.out_head_stride;
    };
    const int64_t splits = std::max<int64_t>(1, p.partitions), span = p.partitions ? kPartition : longest;
    parallel_for(p.seqs * p.heads * splits, 2 * std::min(span, longest) * c.head_size, threads, [=](int64_t task) {
      const int64_t row = task / splits, seq = row / p.heads, h = row % p.heads, first = task % splits * span;
      const int64_t start = h / (p.heads / c.heads) * c.head_size * c.block_size;
      if (p.partitions && first >= lengths[seq]) return;
      Head<T> head;
      head.cache = c;
      head.keys = (const T*)key_cache + start;
      head.values = (const T*)value_cache + start;
      head.table = tables + seq * p.table_stride;
      head.length = lengths[seq];
      head.slope = slopes ? slopes[h] : 0;
      head.set_query((const T*)query + seq * p.query_stride + h * p.query_head_stride, p.scale);
      Mean mean;
      for (int64_t at = first; at < std::min<int64_t>(first + span, head.length); at += kPartition)
        head.attend(at, mean);
      if (!p.partitions) return mean.write(out_of(row), c.head_size);
      max_logits[task] = mean.largest;
      exp_sums[task] = mean.total;
      mean.write((T*)partials + task * c.head_size, c.head_size);
    });
    if (!p.partitions) return;
    parallel_for(p.seqs * p.heads, p.partitions * c.head_size, threads, [=](int64_t row) {
      Mean mean;
      const int64_t first = row * p.partitions, used = (lengths[row / p.heads] + kPartition - 1) / kPartition;
      for (int64_t i = first; i < first + used; ++i)
        mean.merge(max_logits[i], exp_sums[i], (const T*)partials + i * c.head_size, c.head_size);
      mean.write(out_of(row), c.head_size);
    });
  });
}
