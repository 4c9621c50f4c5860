// Attention in plain arithmetic: for CoreX, for float32, and for NVIDIA GPUs before Ampere.
//
// Threads follow the cache's layout, which leaves no sum across threads in either inner loop: for keys a thread owns
// two tokens, and for values it owns two rows.
#include "attention.cuh"

namespace hot_path {
namespace {

constexpr int kThreads = 256, kTile = 4, kOwned = 2, kParts = 8;
constexpr int kSteps = 2;  // in a batch; a step is one vector for each token or row that a thread owns
static_assert(kThreads == kMaxHeadSize && kThreads * kOwned == kPartition, "the mapping of threads depends on these");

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
    seq = blockIdx.y;
    block_shift = __ffs(int(p.cache.block_size)) - 1;
    length = t.lengths[seq];
    const int likely_begin = blockIdx.z * partition_size(p, p.max_tokens, p.may_keep_pace);
    look_up(likely_begin);
    valid = length >= 0 && length <= p.max_tokens;
    const int size = partition_size(p, length, keeps_pace(p, t.lengths, length));
    begin = blockIdx.z * size;
    end = valid ? min(length, begin + size) : 0;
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

  // Whether the block has a result. An empty sequence has one, of zeros.
  HOT_PATH_INLINE bool finish() const {
    assert(valid && "a sequence's length or block_tables leads outside the cache");
    return begin == 0 || begin < end;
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

struct alignas(16) PerHead {
  float at[kTile];
};

struct Shared {
  PerHead query[kMaxHeadSize];                   // scaled
  PerHead weights[kPartition + kPartition / 4];  // a gap after each vector's tokens keeps neighbours in different banks
  PerHead sums[kThreads * kOwned];
  PerHead threads[kThreads], parts[kParts];
  BlockOffsets offsets;
};

// Combines each head's value over the block. Without shuffles, block_reduce would take as long as a product.
template <class Op>
HOT_PATH_INLINE void over_threads(PerHead& values, Shared& shared, Op op) {
  shared.threads[threadIdx.x] = values;
  __syncthreads();
  if (threadIdx.x < kParts * kTile) {
    const int part = threadIdx.x / kTile, h = threadIdx.x % kTile;
    float value = shared.threads[part].at[h];
#pragma unroll
    for (int i = kParts; i < kThreads; i += kParts) value = op(value, shared.threads[part + i].at[h]);
    shared.parts[part].at[h] = value;
  }
  __syncthreads();
  values = shared.parts[0];
#pragma unroll
  for (int part = 1; part < kParts; ++part) {
    const PerHead other = shared.parts[part];
#pragma unroll
    for (int h = 0; h < kTile; ++h) values.at[h] = op(values.at[h], other.at[h]);
  }
}

// sums[j][h] += the first `used` elements of vectors[j], times factors[.][h]
template <class T>
HOT_PATH_INLINE void accumulate(PerHead (&sums)[kOwned], const Wide<T>* vectors, const PerHead* factors,
                                int used = 16 / sizeof(T)) {
#pragma unroll
  for (int i = 0; i < int(16 / sizeof(T)); ++i) {
    if (i >= used) continue;
    const PerHead factor = factors[i];
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      const float element = vectors[j][i];
#pragma unroll
      for (int h = 0; h < kTile; ++h) sums[j].at[h] += element * factor.at[h];
    }
  }
}

// Runs fetch(step, vectors) ahead of consume(step, vectors), a batch at a time.
template <class T>
struct Steps {
  Pipeline<T, kSteps * kOwned> pipeline;
  int count;

  template <class Fetch>
  HOT_PATH_INLINE auto batched(Fetch fetch) const {
    return [=, last = count - 1](int index, Wide<T>* batch) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) fetch(min(index * kSteps + i, last), batch + i * kOwned);
    };
  }

  template <class Fetch>
  HOT_PATH_INLINE void start(int steps, Fetch fetch) {
    count = steps;
    pipeline.start((count + kSteps - 1) / kSteps, batched(fetch));
  }

  template <class Fetch, class Consume>
  HOT_PATH_INLINE void finish(Fetch fetch, Consume consume) {
    pipeline.finish((count + kSteps - 1) / kSteps, batched(fetch), [&](int index, const Wide<T>* batch) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        if (i == 0 || index * kSteps + i < count) consume(index * kSteps + i, batch + i * kOwned);
    });
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) attend_kernel(AttentionPlan p, Tensors<T> t, Tiling tiling) {
  constexpr int x = 16 / sizeof(T);
  __shared__ Shared shared;
  let_next_kernel_start();
  Share<T> share(p, t, tiling);
  const int thread = threadIdx.x, head_size = p.cache.head_size, shift = share.block_shift, within = (1 << shift) - 1;
  if (thread < head_size) {
#pragma unroll
    for (int h = 0; h < kTile; ++h) shared.query[thread].at[h] = widen(share.query(h)[thread]) * p.scale;
  }

  // For values, threads form slices. Each has a thread for every two rows, and takes every slices-th vector of tokens.
  const int half = head_size / 2, slices = kThreads / head_size * 2;
  const int row = thread / 2 % half, slice = thread / head_size * 2 + thread % 2;

  float largest[kTile];
  PerHead total = {}, sums[kOwned] = {};
#pragma unroll
  for (int h = 0; h < kTile; ++h) largest[h] = -INFINITY;

  for (int first = share.begin; first < share.end; first += kPartition) {
    const int tokens = min(kPartition, share.end - first), whole = tokens / x;
    share.locate(first, shared.offsets);
    __syncthreads();
    share.prefetch_if_small(shared.offsets);

    const T* keys[kOwned];
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      const int token = thread + j * kThreads;
      keys[j] = t.keys + shared.offsets.keys[token >> shift] + (token & within) * x;
    }
    const auto fetch_keys = [&](int step, Wide<T>* to) {
#pragma unroll
      for (int j = 0; j < kOwned; ++j) to[j] = load_once(keys[j] + (step * x << shift));
    };
    PerHead logits[kOwned] = {};
    Steps<T> steps;
    steps.start(thread < tokens ? head_size / x : 0, fetch_keys);
    steps.finish(fetch_keys, [&](int step, const Wide<T>* k) { accumulate<T>(logits, k, shared.query + step * x); });

    // The first values travel while the softmax is computed.
    const auto fetch_values = [&](int step, Wide<T>* to) {
      const int token = (slice + step * slices) * x;
      const T* from = t.values + shared.offsets.values[token >> shift] + (token & within);
#pragma unroll
      for (int j = 0; j < kOwned; ++j) to[j] = load_once(from + ((row + j * half) << shift));
    };
    steps.start(slice < slices ? (whole - slice + slices - 1) / slices : 0, fetch_values);

    PerHead top;
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float slope = share.slope(h);
      top.at[h] = largest[h];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int token = thread + j * kThreads;
        float& logit = logits[j].at[h];
        logit = token < tokens ? logit + slope * (first + token - share.length + 1) : -INFINITY;
        top.at[h] = fmaxf(top.at[h], logit);
      }
    }
    over_threads(top, shared, Max());
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float decay = __expf(largest[h] - top.at[h]);
      largest[h] = top.at[h];
      total.at[h] *= decay;
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int token = thread + j * kThreads;
        sums[j].at[h] *= decay;
        total.at[h] += shared.weights[token + token / x].at[h] = __expf(logits[j].at[h] - top.at[h]);
      }
    }
    __syncthreads();

    steps.finish(fetch_values, [&](int step, const Wide<T>* v) {
      accumulate<T>(sums, v, shared.weights + (slice + step * slices) * (x + 1));
    });
    if (tokens % x && slice == whole % slices) {
      // Slots past the end may hold NaN, so a weight of zero is not enough to leave them out.
      Wide<T> last[kOwned];
      fetch_values(steps.count, last);
      accumulate<T>(sums, last, shared.weights + whole * (x + 1), tokens % x);
    }
    __syncthreads();
  }
  if (!share.finish()) return;

  if (slice < slices) {
#pragma unroll
    for (int j = 0; j < kOwned; ++j) shared.sums[slice * head_size + row + j * half] = sums[j];
  }
  over_threads(total, shared, Sum());
  if (thread >= head_size) return;
  const bool whole = share.begin == 0 && share.end == share.length;
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    float sum = 0;
#pragma unroll 1
    for (int s = 0; s < slices; ++s) sum += shared.sums[s * head_size + thread].at[h];
    if (h >= share.heads.count) break;
    T* to = place_result(p, t, whole, share.heads.first + h, total.at[h], largest[h], thread == 0);
    narrow(to[thread], share.length ? __fdividef(sum, total.at[h]) : 0.f);
  }
}

}  // namespace

template <class T>
Error attend_portably(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  const Tiling tiling(p, kTile);
  return launch(attend_kernel<T>, tiling.grid(p), kThreads, stream, p, t, tiling);
}

template Error attend_portably(const AttentionPlan&, const Tensors<float>&, Executor);
template Error attend_portably(const AttentionPlan&, const Tensors<__half>&, Executor);
template Error attend_portably(const AttentionPlan&, const Tensors<Bfloat16>&, Executor);

}  // namespace hot_path
