// Attention in plain arithmetic: for CoreX, for float32, and for NVIDIA GPUs before Ampere.
//
// Threads follow the cache's layout, which leaves no sum across threads in either inner loop: for keys a thread owns
// two tokens, and for values it owns two rows.
#include "attention.cuh"

namespace hot_path {
namespace {

constexpr int kThreads = 256, kTile = 4, kOwned = 2;
constexpr int kSteps = 2;  // in a batch; a step is one vector for each token or row that a thread owns
static_assert(kThreads == kMaxHeadSize && kThreads * kOwned == kPartition, "the mapping of threads depends on these");

struct alignas(16) PerHead {
  float at[kTile];
};

struct Shared {
  PerHead query[kMaxHeadSize];                   // scaled
  PerHead weights[kPartition + kPartition / 4];  // a gap after each vector's tokens keeps neighbours in different banks
  PerHead sums[kThreads * kOwned];
  BlockOffsets offsets;
};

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

  float largest[kTile], total[kTile] = {};
  PerHead sums[kOwned] = {};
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

    float top[kTile];
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float slope = share.slope(h);
      top[h] = largest[h];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int token = thread + j * kThreads;
        float& logit = logits[j].at[h];
        logit = token < tokens ? logit + slope * (first + token - share.length + 1) : -INFINITY;
        top[h] = fmaxf(top[h], logit);
      }
    }
    block_reduce(top, -INFINITY, Max());
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float decay = __expf(largest[h] - top[h]);
      largest[h] = top[h];
      total[h] *= decay;
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int token = thread + j * kThreads;
        sums[j].at[h] *= decay;
        total[h] += shared.weights[token + token / x].at[h] = __expf(logits[j].at[h] - top[h]);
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
  block_reduce(total, 0, Sum());
  if (thread >= head_size) return;
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    float sum = 0;
#pragma unroll 1
    for (int s = 0; s < slices; ++s) sum += shared.sums[s * head_size + thread].at[h];
    if (h < share.heads.count) share.write(h, thread, sum, total[h], largest[h]);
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
