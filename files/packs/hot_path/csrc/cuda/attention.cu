// Decode attention over the paged cache.
//
// A block attends to one partition at a time, for up to kTile query heads that share a KV head, so the cache is read
// once for all of them. V1 walks a sequence's partitions in one block; V2 gives each its own and then merges them.
// Threads follow the cache's layout, which leaves no sum across threads in either inner loop: for keys a thread owns
// tokens, and for values it owns rows.
#include "device.cuh"

using namespace hot_path;

#ifndef KDEPTH
#define KDEPTH 4
#endif
#ifndef LDMODE
#define LDMODE 1
#endif
#ifndef MINB
#define MINB 2
#endif

namespace {

constexpr int kThreads = 256, kTile = 4;
constexpr int kOwned = kPartition / kThreads;  // tokens, or rows, of one thread
constexpr int kDepth = KDEPTH;  // loads in one batch, for each of those
static_assert(kThreads == kMaxHeadSize && kOwned == 2, "the mapping of threads to rows depends on these");

struct alignas(16) PerHead {
  float at[kTile];

  HOT_PATH_INLINE float operator[](int h) const { return at[h]; }
};

template <class T>
struct Tensors {
  T* out;
  float *exp_sums, *max_logits;
  T* partials;
  const T *query, *keys, *values;
  const int32_t *tables, *lengths;
  const float* slopes;
};

struct Shared {
  PerHead query[kMaxHeadSize];  // scaled
  PerHead weights[kPartition + kPartition / 4];  // see padded()
  PerHead sums[kThreads * kOwned];
  int64_t value_blocks[kPartition / 8];
};

// A gap after each vector's tokens puts neighbouring threads' weights in different banks.
template <int x>
HOT_PATH_INLINE int padded(int token) { return token + token / x; }

// For data that is read once.
template <class T>
HOT_PATH_INLINE Wide<T> stream_in(const T* from) {
#if HOT_PATH_SM >= 800 && LDMODE
  Wide<T> v;
#if LDMODE == 1
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3]) : "l"(from));
  return v;
#else
  return load<16 / sizeof(T)>(from);
#endif
}

// Feeds `count` steps to consume(step, vectors). While one batch is consumed, fetch(step, vectors) loads the other.
template <class T>
struct Pipeline {
  Wide<T> batches[2][kDepth][kOwned];

  // Steps past the end repeat the last one and are never consumed, which keeps branches from between the loads.
  template <class Fetch>
  HOT_PATH_INLINE void fill(int batch, int first, int count, Fetch fetch) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) fetch(max(0, min(first + i, count - 1)), batches[batch][i]);
  }

  // Call fill(0, 0, ...) first.
  template <class Fetch, class Consume>
  HOT_PATH_INLINE void run(int count, Fetch fetch, Consume consume) {
#pragma unroll 1
    for (int base = 0; base < count; base += 2 * kDepth) {
#pragma unroll
      for (int batch = 0; batch < 2; ++batch) {
        const int first = base + batch * kDepth;
        if (first + kDepth < count) fill(1 - batch, first + kDepth, count, fetch);
#pragma unroll
        for (int i = 0; i < kDepth; ++i)
          if (first + i < count) consume(first + i, batches[batch][i]);
      }
    }
  }
};

// sums[j][h] += the first `used` elements of vectors[j] . factors[.][h]
template <class T>
HOT_PATH_INLINE void accumulate(float (&sums)[kOwned][kTile], const Wide<T> (&vectors)[kOwned], const PerHead* factors,
                                int used = 16 / sizeof(T)) {
#pragma unroll
  for (int i = 0; i < int(16 / sizeof(T)); ++i) {
    if (i >= used) break;
    const PerHead factor = factors[i];
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      const float element = vectors[j][i];
#pragma unroll
      for (int h = 0; h < kTile; ++h) sums[j][h] += element * factor[h];
    }
  }
}

// blockIdx is (tile of heads, partition, sequence). Tiles of one KV head run side by side and share it in L2.
template <class T>
__global__ void __launch_bounds__(kThreads, MINB) attend_kernel(AttentionPlan p, Tensors<T> t) {
  constexpr int x = 16 / sizeof(T);
  __shared__ Shared shared;
  const int thread = threadIdx.x, seq = blockIdx.z, head_size = p.cache.head_size;
  const int block_size = p.cache.block_size, block_shift = __ffs(block_size) - 1;
  const int group = int(p.heads) / int(p.cache.heads), tiles = (group + kTile - 1) / kTile;
  const int kv_head = blockIdx.x / tiles, first_head = kv_head * group + blockIdx.x % tiles * kTile;
  const int heads = min(kTile, (kv_head + 1) * group - first_head);
  const int head_start = kv_head * head_size * block_size, begin = blockIdx.y * kPartition;
  const int32_t* table = t.tables + seq * p.table_stride;
  let_next_kernel_start();

  // These loads depend on nothing, so they share one trip to memory.
  const int length = t.lengths[seq];
  int32_t blocks[kOwned];
  const auto look_up = [&](int first) {
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      const int token = first + thread + j * kThreads;
      blocks[j] = token < p.max_tokens ? table[token >> block_shift] : 0;
    }
  };
  look_up(begin);
  if (thread < head_size) {
    const T* query = t.query + seq * p.query_stride + first_head * p.query_head_stride + thread;
    PerHead scaled;
#pragma unroll
    for (int h = 0; h < kTile; ++h) scaled.at[h] = widen(query[min(h, heads - 1) * p.query_head_stride]) * float(p.scale);
    shared.query[thread] = scaled;
  }
  bool valid = length >= 0 && length <= p.max_tokens;
  const int end = !valid ? 0 : p.partitions ? min(length, begin + kPartition) : length;

  // For values, threads form slices. Each has a thread for every two rows, and takes every slices-th vector of tokens.
  const int half = head_size / 2, slices = kThreads / head_size * 2;
  const int row = thread / 2 % half, slice = thread / head_size * 2 + thread % 2;

  float largest[kTile], total[kTile] = {}, sums[kOwned][kTile] = {};
#pragma unroll
  for (int h = 0; h < kTile; ++h) largest[h] = -INFINITY;

  for (int first = begin; first < end; first += kPartition) {
    const int tokens = min(kPartition, end - first);
    const T* keys[kOwned];
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      const int token = thread + j * kThreads, offset = token & (block_size - 1);
      const bool known = blocks[j] >= 0 && blocks[j] < p.cache.blocks;
      valid &= known || token >= tokens;
      const int64_t block = known && token < tokens ? blocks[j] : 0;  // idle threads read block 0 and are ignored
      keys[j] = t.keys + block * p.cache.key_block_stride + head_start + offset * x;
      if (offset == 0) shared.value_blocks[token >> block_shift] = block * p.cache.value_block_stride + head_start;
    }
    const auto fetch_keys = [&](int step, Wide<T>(&to)[kOwned]) {
#pragma unroll
      for (int j = 0; j < kOwned; ++j) to[j] = stream_in(keys[j] + (step * x << block_shift));
    };
    const int key_steps = thread < tokens ? head_size / x : 0;
    Pipeline<T> pipeline;
    pipeline.fill(0, 0, key_steps, fetch_keys);
    __syncthreads();
    float logits[kOwned][kTile] = {};
    pipeline.run(key_steps, fetch_keys, [&](int step, const Wide<T>(&vectors)[kOwned]) {
      accumulate<T>(logits, vectors, shared.query + step * x);
    });

    // The first values travel while the softmax is computed.
    const auto fetch_values = [&](int step, Wide<T>(&to)[kOwned]) {
      const int token = (slice + step * slices) * x % kPartition;
      const T* from = t.values + shared.value_blocks[token >> block_shift] + (token & (block_size - 1));
#pragma unroll
      for (int j = 0; j < kOwned; ++j) to[j] = stream_in(from + ((row + j * half) << block_shift));
    };
    const int whole = tokens / x, value_steps = slice < slices ? (whole - slice + slices - 1) / slices : 0;
    pipeline.fill(0, 0, value_steps, fetch_values);
    if (first + kPartition < end) look_up(first + kPartition);

    float top[kTile];
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float slope = t.slopes ? t.slopes[first_head + min(h, heads - 1)] : 0;
      top[h] = largest[h];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int token = thread + j * kThreads;
        logits[j][h] = token < tokens ? logits[j][h] + slope * (first + token - length + 1) : -INFINITY;
        top[h] = fmaxf(top[h], logits[j][h]);
      }
    }
    block_reduce(top, -INFINITY, Max());
    PerHead weights[kOwned];
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float decay = __expf(largest[h] - top[h]);
      largest[h] = top[h];
      total[h] *= decay;
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        sums[j][h] *= decay;
        total[h] += weights[j].at[h] = __expf(logits[j][h] - top[h]);
      }
    }
#pragma unroll
    for (int j = 0; j < kOwned; ++j) shared.weights[padded<x>(thread + j * kThreads)] = weights[j];
    __syncthreads();

    pipeline.run(value_steps, fetch_values, [&](int step, const Wide<T>(&vectors)[kOwned]) {
      accumulate<T>(sums, vectors, shared.weights + (slice + step * slices) * (x + 1));
    });
    if (tokens % x && slice == whole % slices) {
      // Slots past the end may hold NaN, so a weight of zero is not enough to leave them out.
      Wide<T> last[kOwned];
      fetch_values(value_steps, last);
      accumulate<T>(sums, last, shared.weights + whole * (x + 1), tokens % x);
    }
    __syncthreads();
  }
  assert(valid && "a sequence's length or block_tables leads outside the cache");
  if (p.partitions && begin >= end) return;

  if (slice < slices) {
#pragma unroll
    for (int j = 0; j < kOwned; ++j)
      shared.sums[slice * head_size + row + j * half] = {{sums[j][0], sums[j][1], sums[j][2], sums[j][3]}};
  }
  block_reduce(total, 0, Sum());
  if (thread >= head_size) return;
  float result[kTile] = {};
  for (int s = 0; s < slices; ++s) {
    const PerHead part = shared.sums[s * head_size + thread];
#pragma unroll
    for (int h = 0; h < kTile; ++h) result[h] += part[h];
  }
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    if (h >= heads) break;
    const int64_t head = first_head + h, slot = (seq * p.heads + head) * p.partitions + blockIdx.y;
    T* to = p.partitions ? t.partials + slot * head_size : t.out + seq * p.out_stride + head * p.out_head_stride;
    narrow(to[thread], begin < end ? __fdividef(result[h], total[h]) : 0.f);
    if (p.partitions && thread == 0) t.exp_sums[slot] = total[h], t.max_logits[slot] = largest[h];
  }
}

// A softmax-weighted sum of vectors, relative to its largest logit.
template <int N>
struct Partial {
  float largest, total, sums[N];

  HOT_PATH_INLINE void add(const Partial& other) {
    const float top = fmaxf(largest, other.largest), mine = __expf(largest - top), theirs = __expf(other.largest - top);
    largest = top;
    total = total * mine + other.total * theirs;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
  }
};

// Merges V2's partitions. A block writes `columns` vectors of the output, and its threads share out their partitions.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(AttentionPlan p, Tensors<T> t, int columns) {
  constexpr int x = 16 / sizeof(T), kDepth = 4;
  __shared__ Partial<x> shared[kThreads];
  const int thread = threadIdx.x, seq = blockIdx.y, head_size = p.cache.head_size, ways = kThreads / columns;
  const int element = (blockIdx.x * columns + thread % columns) * x, head = element / head_size, d = element % head_size;
  const int used = head < p.heads ? min(int(p.partitions), (t.lengths[seq] + kPartition - 1) / kPartition) : 0;
  const int64_t first = (seq * p.heads + head) * p.partitions;
  wait_for_previous_kernel();

  Partial<x> merged = {-FLT_MAX, 0, {}};  // finite, so that two empty ones merge without NaN
  for (int base = thread / columns; base < used; base += kDepth * ways) {
    Partial<x> parts[kDepth];
    Vector<T, x> means[kDepth];
#pragma unroll
    for (int j = 0; j < kDepth; ++j) {
      const int64_t slot = first + min(base + j * ways, used - 1);
      parts[j].largest = t.max_logits[slot];
      parts[j].total = t.exp_sums[slot];
      means[j] = load<x>(t.partials + slot * head_size + d);
    }
#pragma unroll
    for (int j = 0; j < kDepth; ++j) {
      if (base + j * ways >= used) parts[j].total = 0;
#pragma unroll
      for (int i = 0; i < x; ++i) parts[j].sums[i] = means[j][i] * parts[j].total;
      merged.add(parts[j]);
    }
  }
  for (int active = kThreads / 2; active >= columns; active /= 2) {
    if (thread >= active && thread < 2 * active) shared[thread] = merged;
    __syncthreads();
    if (thread < active) merged.add(shared[thread + active]);
  }
  if (thread >= columns || head >= p.heads) return;
  T* to = t.out + seq * p.out_stride + head * p.out_head_stride + d;
#pragma unroll
  for (int i = 0; i < x; ++i) narrow(to[i], used > 0 ? __fdividef(merged.sums[i], merged.total) : 0.f);
}

}  // namespace

Error hot_path_paged_attention(const AttentionPlan* plan, void* out, float* exp_sums, float* max_logits, void* partials,
                               const void* query, const void* key_cache, const void* value_cache, const int32_t* tables,
                               const int32_t* lengths, const float* slopes, Executor stream) {
  const AttentionPlan& p = *plan;
  if (!aligned({key_cache, value_cache, partials})) return "a cache or tmp_out does not start on a multiple of 16 bytes";
  return with_dtype(p, [&](auto type) -> Error {
    using T = decltype(type);
    const Tensors<T> t = {(T*)out, exp_sums, max_logits, (T*)partials, (const T*)query,
                          (const T*)key_cache, (const T*)value_cache, tables, lengths, slopes};
    const dim3 grid(p.cache.heads * ceil_div(p.heads / p.cache.heads, kTile), p.partitions ? p.partitions : 1, p.seqs);
    const Error error = launch(attend_kernel<T>, grid, kThreads, stream, p, t);
    if (error || !p.partitions) return error;
    int columns = kThreads;  // few enough that one trip to memory fetches a thread's partitions
    while (columns > 4 && kThreads / columns * 4 < p.partitions) columns /= 2;
    const int64_t vectors = p.heads * p.cache.head_size * sizeof(T) / 16;
    return launch<Start::kEarly>(merge_kernel<T>, dim3(ceil_div(vectors, columns), p.seqs), kThreads, stream, p, t, columns);
  });
}
