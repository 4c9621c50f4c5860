// The softmax between the two matrix products of prefill attention. hot_path/blas_attention.py explains the method.
#include "device.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = 128, kOwned = kMaxColumns / kThreads;

// A block takes one row of scores, and keeps it in registers. blockIdx is (row, KV head).
template <class T>
struct Row {
  static constexpr int N = 16 / sizeof(T);
  int position;  // of the row's own token, among the columns
  int64_t start;
  float scores[kOwned];

  HOT_PATH_INLINE static int column(int i) { return (i / N * kThreads + threadIdx.x) * N + i % N; }

  HOT_PATH_INLINE Row(const ScoresPlan& p, const T* all) {
    position = p.lead + blockIdx.x / unsigned(p.group);
    start = (blockIdx.y * p.tokens * p.group + blockIdx.x) * p.columns;
    const int end = min(position + 1, int(p.columns)), begin = position + 1 - p.window;
    Wide<T> held[kOwned / N] = {};
#pragma unroll
    for (int i = 0; i < kOwned; i += N)
      if (column(i) < end) held[i / N] = load<N>(all + start + column(i));
#pragma unroll
    for (int i = 0; i < kOwned; ++i) scores[i] = column(i) >= begin && column(i) < end ? held[i / N][i % N] : -INFINITY;
  }

  // Finite, so that a row that sees none of these columns gets weights of zero and not NaN.
  HOT_PATH_INLINE float largest() const {
    float top[1] = {-FLT_MAX};
#pragma unroll
    for (int i = 0; i < kOwned; ++i) top[0] = fmaxf(top[0], scores[i]);
    block_reduce(top, -FLT_MAX, Max());
    return top[0];
  }
};

HOT_PATH_INLINE int64_t shift_index(const ScoresPlan& p) {
  return blockIdx.y * p.shift_head_stride + blockIdx.x * p.shift_stride;
}

template <class T>
__global__ void __launch_bounds__(kThreads) shift_kernel(ScoresPlan p, const T* scores, T* shifts) {
  const float largest = Row<T>(p, scores).largest();
  if (threadIdx.x == 0) narrow(shifts[shift_index(p)], largest == -FLT_MAX ? 0.f : -largest / p.shift_unit);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    weigh_kernel(ScoresPlan p, T* scores, float* state, const T* shifts, const float* slopes) {
  constexpr int N = Row<T>::N;
  Row<T> row(p, scores);
  state += blockIdx.y * p.state_stride + blockIdx.x * 3;
  const float shift = shifts ? widen(shifts[shift_index(p)]) * p.shift_unit : 0;
  const float old_largest = threadIdx.x ? 0 : state[0], old_total = threadIdx.x ? 0 : state[1];
  if (slopes) {
    const float slope = slopes[blockIdx.y * p.group + blockIdx.x % unsigned(p.group)];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) row.scores[i] += slope * (row.column(i) - row.position);
  }
  const float largest = row.largest();
  float total[1] = {0};
#pragma unroll
  for (int i = 0; i < kOwned; ++i) total[0] += row.scores[i] = __expf(row.scores[i] - largest);
  block_reduce(total, 0, Sum());

  const float per_total = total[0] == 0 ? 0 : 1 / total[0];
#pragma unroll
  for (int i = 0; i < kOwned; i += N) {
    Wide<T> weights = {};
#pragma unroll
    for (int e = 0; e < N; ++e) weights.set(e, row.scores[i + e] * per_total);
    if (row.column(i) < p.columns) store(scores + row.start + row.column(i), weights);
  }
  if (threadIdx.x) return;
  const float top = fmaxf(old_largest, largest - shift), mine = total[0] * __expf(largest - shift - top);
  const float sum = old_total * __expf(old_largest - top) + mine;
  state[0] = top, state[1] = sum, state[2] = sum == 0 ? 0 : mine / sum;
}

}  // namespace

Error hot_path_shift_scores(const ScoresPlan* plan, const void* scores, void* shifts, Executor stream) {
  const ScoresPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return launch(shift_kernel<T>, dim3(p.tokens * p.group, p.kv_heads), kThreads, stream, p, (const T*)scores,
                  (T*)shifts);
  });
}

Error hot_path_weigh_scores(const ScoresPlan* plan, void* scores, float* state, const void* shifts, const float* slopes,
                            Executor stream) {
  const ScoresPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return launch(weigh_kernel<T>, dim3(p.tokens * p.group, p.kv_heads), kThreads, stream, p, (T*)scores, state,
                  (const T*)shifts, slopes);
  });
}
