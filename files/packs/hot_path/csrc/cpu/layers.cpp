// The ops that work on one token at a time: normalisation, activation, rotation and expert routing.
#include <cmath>

#include "dispatch.h"

using namespace hot_path;

namespace {

template <class T>
T* row_of(T* data, const RowPlan& plan, RowStrides strides, int64_t row) {
  return data + row / plan.inner * strides.outer + row % plan.inner * strides.inner;
}

template <class T>
void normalise(const RowPlan& plan, T* out, const T* in, const T* weight) {
  Floats squares{};
  for_vectors(plan.width, [&](int64_t i, int n) {
    const Floats x = load(in + i, n);
    squares += x * x;
  });
  const float scale = 1 / std::sqrt(sum(squares) / plan.width + plan.epsilon);
  for_vectors(plan.width, [&](int64_t i, int n) { store(out + i, load(in + i, n) * scale * load(weight + i, n), n); });
}

template <class T>
void rotate_halves(T* head, const T* cos_sin, int64_t half) {
  for_vectors(half, [&](int64_t i, int n) {
    const Floats x = load(head + i, n), y = load(head + half + i, n);
    const Floats cos = load(cos_sin + i, n), sin = load(cos_sin + half + i, n);
    store(head + i, x * cos - y * sin, n);
    store(head + half + i, y * cos + x * sin, n);
  });
}

template <class T>
void rotate_neighbours(T* head, const T* cos_sin, int64_t half) {
  for_vectors(2 * half, [&](int64_t i, int n) {
    const Floats v = load(head + i, n), c = load(cos_sin + i / 2, n / 2), s = load(cos_sin + half + i / 2, n / 2);
    const Floats cos = {c[0], c[0], c[1], c[1], c[2], c[2], c[3], c[3]};
    const Floats sin = {-s[0], s[0], -s[1], s[1], -s[2], s[2], -s[3], s[3]};
    store(head + i, v * cos + Floats{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]} * sin, n);
  });
}

// Keeps the k largest logits in order, by insertion. Of equal ones the lower expert comes first.
template <class T>
void choose(const TopkPlan& plan, const T* logits, float* weights, int32_t* ids) {
  int64_t held = 0;
  for_vectors(plan.experts, [&](int64_t i, int n) {
    const Floats v = load(logits + i, n);
    for (int lane = 0; lane < n; ++lane) {
      if (held == plan.k && !(v[lane] > weights[held - 1])) continue;
      int64_t at = held < plan.k ? held++ : held - 1;
      for (; at > 0 && v[lane] > weights[at - 1]; --at) {
        weights[at] = weights[at - 1];
        ids[at] = ids[at - 1];
      }
      weights[at] = v[lane];
      ids[at] = int32_t(i + lane);
    }
  });
}

// Turns the k chosen logits into their shares of the softmax over `count` logits.
template <class T>
void weigh(const TopkPlan& plan, const T* logits, int64_t count, float* weights) {
  const float largest = weights[0];
  Floats terms{};
  for_vectors(count, [&](int64_t i, int n) {
    terms += select(lanes_below(n), exp_nonpositive(load(logits + i, n) - largest), Floats{});
  });
  const float total = sum(terms);
  for_vectors(plan.k, [&](int64_t i, int n) {
    store(weights + i, exp_nonpositive(load(weights + i, n) - largest) / total, n);
  });
}

}  // namespace

const char* hot_path_device() { return "cpu"; }

const char* hot_path_variant() { return HOT_PATH_HAS_AVX2 ? "avx2" : "portable"; }

Error hot_path_launch_all(const Launch* launches, uintptr_t count, uintptr_t* at, Executor threads) {
  return launch_all(launches, count, *at, threads);
}

Error hot_path_rms_norm(const RowPlan* plan, void* out, const void* input, const void* weight, Executor threads) {
  const RowPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.rows, p.width, threads, [=](int64_t row) {
      normalise(p, row_of((T*)out, p, p.a, row), row_of((const T*)input, p, p.b, row), (const T*)weight);
    });
  });
}

Error hot_path_fused_add_rms_norm(const RowPlan* plan, void* input, void* residual, const void* weight,
                                  Executor threads) {
  const RowPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.rows, p.width, threads, [=](int64_t row) {
      T* x = row_of((T*)input, p, p.a, row);
      T* total = row_of((T*)residual, p, p.b, row);
      for_vectors(p.width, [&](int64_t i, int n) { store(total + i, load(x + i, n) + load(total + i, n), n); });
      normalise(p, x, total, (const T*)weight);
    });
  });
}

Error hot_path_silu_and_mul(const RowPlan* plan, void* out, const void* input, Executor threads) {
  const RowPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.rows, 2 * p.width, threads, [=](int64_t row) {
      T* to = row_of((T*)out, p, p.a, row);
      const T* from = row_of((const T*)input, p, p.b, row);
      for_vectors(p.width,
                  [&](int64_t i, int n) { store(to + i, silu(load(from + i, n)) * load(from + p.width + i, n), n); });
    });
  });
}

Error hot_path_rotary_embedding(const RotaryPlan* plan, const int64_t* positions, void* query, void* key,
                                const void* cos_sin, Executor threads) {
  const RotaryPlan p = *plan;
  for (int64_t token = 0; token < p.tokens; ++token)
    if (positions[token] < 0 || positions[token] >= p.max_position) return "a position lies outside cos_sin_cache";
  const int64_t heads = p.query_heads + p.key_heads;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.tokens, heads * p.rotary_dim, threads, [=](int64_t token) {
      const T* angles = (const T*)cos_sin + positions[token] * p.rotary_dim;
      for (int64_t h = 0; h < heads; ++h) {
        T* head = h < p.query_heads ? (T*)query + token * p.query_stride + h * p.query_head_stride
                                    : (T*)key + token * p.key_stride + (h - p.query_heads) * p.key_head_stride;
        if (p.neox)
          rotate_halves(head, angles, p.rotary_dim / 2);
        else
          rotate_neighbours(head, angles, p.rotary_dim / 2);
      }
    });
  });
}

Error hot_path_topk_softmax(const TopkPlan* plan, float* weights, int32_t* ids, int32_t* source_rows,
                            const void* logits, Executor threads) {
  const TopkPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.tokens, 4 * p.experts, threads, [=](int64_t token) {
      choose(p, (const T*)logits + token * p.stride, weights + token * p.k, ids + token * p.k);
      weigh(p, (const T*)logits + token * p.stride, p.experts, weights + token * p.k);
      for (int64_t rank = 0; rank < p.k; ++rank) source_rows[token * p.k + rank] = int32_t(rank * p.tokens + token);
    });
  });
}

Error hot_path_route_experts(const TopkPlan* plan, float* weights, int32_t* ids, const void* logits, uintptr_t shared,
                             Executor threads) {
  const TopkPlan p = *plan;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.tokens, p.experts, threads, [=](int64_t token) {
      const T* row = (const T*)logits + token * p.stride;
      const int64_t first = token * (p.k + shared);
      choose(p, row, weights + first, ids + first);
      weigh(p, weights + first, p.k, weights + first);
      if (shared) weights[first + p.k] = 1 / (1 + std::exp(-load(row + p.experts, 1)[0])), ids[first + p.k] = p.experts;
    });
  });
}
