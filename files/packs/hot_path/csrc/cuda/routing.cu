// Mixture-of-experts routing: the k largest softmax weights of each token.
#include "device.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = 128;
constexpr int kHeld = 8;  // logits that a thread keeps in registers; those past 256 experts are read again

// Integers above 0 in the order of the floats, so that even NaN logits choose k distinct, valid experts.
HOT_PATH_INLINE uint32_t to_key(float x) {
  const uint32_t bits = __float_as_uint(x == 0 ? 0.f : x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
}

HOT_PATH_INLINE float from_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// One team a token. Each round finds the best expert after the last one chosen; of equal ones the lower comes first.
// With kAmongChosen the softmax is over the chosen experts only, and each member keeps the one of its own rank.
template <class T, bool kAmongChosen>
__global__ void __launch_bounds__(kThreads)
    topk_softmax_kernel(TopkPlan p, float* weights, int32_t* ids, int32_t* source_rows, const T* logits, bool shared) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t token = int64_t(blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam;
  const int member = threadIdx.x % kTeam, experts = token < p.tokens ? p.experts : 0;  // idle teams still meet barriers
  logits += token * p.stride;
  uint32_t held[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j) {
    const int expert = member + j * kTeam;
    const float logit = expert < experts ? widen(logits[expert]) : 0;
    held[j] = expert < experts ? to_key(logit) : 0;
  }

  const float shared_gate = shared && experts ? widen(logits[experts]) : 0;

  uint32_t last_key = ~0u;
  int last_expert = -1, my_expert = 0;
  float largest = 0, total = 0, my_weight = 0;
#pragma unroll 1
  for (int rank = 0; rank < p.k; ++rank) {
    uint32_t best = 0;
    int best_expert = 0;
#pragma unroll
    for (int j = 0; j < kHeld; ++j)
      if (held[j] > best) best = held[j], best_expert = member + j * kTeam;
#pragma unroll 1
    for (int expert = member + kHeld * kTeam; expert < experts; expert += kTeam) {
      const uint32_t key = to_key(widen(logits[expert]));
      const bool free = key < last_key || (key == last_key && expert > last_expert);
      if (free && key > best) best = key, best_expert = expert;
    }
    last_key = team_reduce(best, Max());
    last_expert = ~team_reduce(best == last_key ? ~uint32_t(best_expert) : 0u, Max());

    if (rank == 0) largest = from_key(last_key);
    if (rank == 0 && !kAmongChosen) {
#pragma unroll
      for (int j = 0; j < kHeld; ++j) total += held[j] ? __expf(from_key(held[j]) - largest) : 0;
#pragma unroll 1
      for (int expert = member + kHeld * kTeam; expert < experts; expert += kTeam)
        total += __expf(widen(logits[expert]) - largest);
      total = team_reduce(total, Sum());
    }
#pragma unroll
    for (int j = 0; j < kHeld; ++j)
      if (member + j * kTeam == last_expert) held[j] = 0;
    const float weight = __expf(from_key(last_key) - largest);
    if (kAmongChosen) {
      total += weight;
      if (member == rank) my_weight = weight, my_expert = last_expert;
    } else if (member == 0 && experts) {
      weights[token * p.k + rank] = __fdividef(weight, total);
      ids[token * p.k + rank] = last_expert;
      source_rows[token * p.k + rank] = int32_t(rank * p.tokens + token);
    }
  }
  if (!kAmongChosen || !experts) return;
  const int64_t first = token * (p.k + shared);
  if (member < p.k) weights[first + member] = __fdividef(my_weight, total), ids[first + member] = my_expert;
  if (member == 0 && shared) weights[first + p.k] = sigmoid(shared_gate), ids[first + p.k] = experts;
}

template <bool kAmongChosen>
Error choose(const TopkPlan& p, float* weights, int32_t* ids, int32_t* source_rows, const void* logits, bool shared,
             Executor stream) {
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return launch<Start::kEarly>(topk_softmax_kernel<T, kAmongChosen>, dim3(ceil_div(p.tokens, kThreads / kTeam)),
                                 kThreads, stream, p, weights, ids, source_rows, (const T*)logits, shared);
  });
}

}  // namespace

Error hot_path_topk_softmax(const TopkPlan* plan, float* weights, int32_t* ids, int32_t* source_rows,
                            const void* logits, Executor stream) {
  return choose<false>(*plan, weights, ids, source_rows, logits, false, stream);
}

Error hot_path_route_experts(const TopkPlan* plan, float* weights, int32_t* ids, const void* logits, uintptr_t shared,
                             Executor stream) {
  return choose<true>(*plan, weights, ids, nullptr, logits, shared, stream);
}
