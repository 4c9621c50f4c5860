// Decode attention over the paged cache: the choice of kernel, and the merge of a sequence's partitions.
#include "attention.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = 256;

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

// A block writes `columns` vectors of the output, and its threads share out their partitions.
template <class T, bool kShort>
__global__ void __launch_bounds__(kThreads) merge_kernel(AttentionPlan p, Tensors<T> t, int columns) {
  constexpr int x = 16 / sizeof(T), kAtOnce = 4;
  __shared__ Partial<x> shared[kThreads];
  const int thread = threadIdx.x, seq = blockIdx.y, head_size = p.cache.head_size, ways = kThreads / columns;
  const int element = (blockIdx.x * columns + thread % columns) * x, head = element / head_size,
            d = element % head_size;
  const int length = t.lengths[seq];
  const int count = kShort ? min(int(p.partitions), (length + kShortPartition - 1) / kShortPartition)
                           : partitions_in_use(length, partition_size(p, length, keeps_pace(p, t.lengths, length)));
  const int used = head < p.heads ? count : 0;
  const int64_t first = (seq * p.heads + head) * p.partitions;
  wait_for_previous_kernel();
  if (!kShort && count == 1) return;  // that block has written the output

  Partial<x> merged = {-FLT_MAX, 0, {}};  // finite, so that two empty ones merge without NaN
  for (int base = thread / columns; base < used; base += kAtOnce * ways) {
    Partial<x> parts[kAtOnce];
    Vector<T, x> means[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int64_t slot = first + min(base + j * ways, used - 1);
      parts[j].largest = t.max_logits[slot];
      parts[j].total = t.exp_sums[slot];
      means[j] = load<x>(t.partials + slot * head_size + d);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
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

template <class T>
Error attend(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  if constexpr (sizeof(T) == 2) {
    if (p.splits == 0) return attend_in_short_partitions(p, t, stream);
  }
  if constexpr (kOldestSm >= 800 && sizeof(T) == 2)
    return attend_on_tensor_cores(p, t, stream);
  else
    return attend_portably(p, t, stream);
}

}  // namespace

Error hot_path_paged_attention(const AttentionPlan* plan, void* out, float* exp_sums, float* max_logits, void* partials,
                               const void* query, const void* key_cache, const void* value_cache, const int32_t* tables,
                               const int32_t* lengths, const float* slopes, Executor stream) {
  const AttentionPlan& p = *plan;
  if (!aligned({key_cache, value_cache, partials})) return "a cache or tmp_out is not aligned to 16 bytes";
  return with_dtype(p, [&](auto type) -> Error {
    using T = decltype(type);
    const Tensors<T> t = {
        (T*)out, exp_sums, max_logits, (T*)partials, (const T*)query, (const T*)key_cache, (const T*)value_cache,
        tables,  lengths,  slopes};
    const Error error = attend(p, t, stream);
    if (error || !p.partitions) return error;

    int columns = kThreads;  // few enough that one trip to memory fetches a thread's partitions
    while (columns > 4 && kThreads / columns * 4 < p.partitions) columns /= 2;
    const dim3 grid(ceil_div(p.heads * p.cache.head_size * sizeof(T) / 16, columns), p.seqs);
    const auto kernel = p.splits ? merge_kernel<T, false> : merge_kernel<T, true>;
    return launch<Start::kEarly>(kernel, grid, kThreads, stream, p, t, columns);
  });
}
