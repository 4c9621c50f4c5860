// A linear layer and routed experts for a few tokens, and the sum that ends a grouped product.
#include "dispatch.h"

using namespace hot_path;

namespace {

template <class T>
float dot(const T* a, const T* b, int64_t count) {
  Floats sums{};
  for_vectors(count, [&](int64_t i, int n) { sums += load(a + i, n) * load(b + i, n); });
  return sum(sums);
}

}  // namespace

Error hot_path_project(const ProjectPlan* plan, void* out, const void* x, const void* weight, Executor threads) {
  const ProjectPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for((p.width + kLanes - 1) / kLanes, kLanes * p.tokens * p.depth, threads, [=](int64_t task) {
      const int64_t first = task * kLanes;
      const int n = std::min<int64_t>(kLanes, p.width - first);
      for (int64_t token = 0; token < p.tokens; ++token) {
        float sums[kLanes] = {};
        for (int i = 0; i < n; ++i)
          sums[i] = dot((const T*)weight + (first + i) * p.depth, (const T*)x + token * p.x_stride, p.depth);
        store((T*)out + token * p.out_stride + first, load(sums), n);
      }
    });
  });
}

Error hot_path_direct_experts(const ExpertsPlan* plan, void* out, void* inner, const void* x, const void* gate_up,
                              const void* down, const float* weights, const int32_t* ids, Executor threads) {
  const ExpertsPlan p = *plan;
  for (int64_t pair = 0; pair < p.tokens * p.k; ++pair)
    if (ids[pair] < 0 || ids[pair] >= p.experts) return "ids names an expert that does not exist";
  const int64_t inner_vectors = (p.size + kLanes - 1) / kLanes, out_vectors = (p.hidden + kLanes - 1) / kLanes;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.tokens * p.k * inner_vectors, 2 * kLanes * p.hidden, threads, [=](int64_t task) {
      const int64_t pair = task / inner_vectors, first = task % inner_vectors * kLanes;
      const int n = std::min<int64_t>(kLanes, p.size - first);
      float sums[2][kLanes] = {};
      for (int i = 0; i < 2 * n; ++i) {
        const T* row = (const T*)gate_up + ((ids[pair] * 2 + i / n) * p.size + first + i % n) * p.hidden;
        sums[i / n][i % n] = dot(row, (const T*)x + pair / p.k * p.x_stride, p.hidden);
      }
      store((T*)inner + pair * p.size + first, silu(load(sums[0])) * load(sums[1]), n);
    });
    parallel_for(p.tokens * out_vectors, kLanes * p.k * p.size, threads, [=](int64_t task) {
      const int64_t token = task / out_vectors, first = task % out_vectors * kLanes;
      const int n = std::min<int64_t>(kLanes, p.hidden - first);
      float sums[kLanes] = {};
      for (int64_t pair = token * p.k; pair < (token + 1) * p.k; ++pair) {
        const T* rows = (const T*)down + (ids[pair] * p.hidden + first) * p.size;
        for (int i = 0; i < n; ++i)
          sums[i] += weights[pair] * dot(rows + i * p.size, (T*)inner + pair * p.size, p.size);
      }
      store((T*)out + token * p.hidden + first, load(sums), n);
    });
  });
}

Error hot_path_sum_experts(const ExpertsPlan* plan, void* out, const void* results, const float* weights,
                           const int64_t* places, Executor threads) {
  const ExpertsPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.tokens, p.k * p.hidden, threads, [=](int64_t token) {
      for_vectors(p.hidden, [&](int64_t i, int n) {
        Floats total{};
        for (int64_t pair = token * p.k; pair < (token + 1) * p.k; ++pair)
          total += weights[pair] * load((const T*)results + (places ? places[pair] : pair) * p.hidden + i, n);
        store((T*)out + token * p.hidden + i, total, n);
      });
    });
  });
}
