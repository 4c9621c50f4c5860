// Routed experts for a few tokens, where the time goes into reading weights; and the sum that ends a grouped product.
#include "dots.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = kDotThreads, kTeams = kThreads / kTeam;

HOT_PATH_INLINE int64_t checked(const ExpertsPlan& p, int32_t expert) {
  assert(expert >= 0 && expert < p.experts && "ids names an expert that does not exist");
  return expert;
}

// A block takes kColumns rows of gate and the same rows of up, and a thread one vector of each, and of x. blockIdx is
// (pair, rows), so pairs that share an expert share its rows in L2.
constexpr int kColumns = kTeams / 2;

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 4)
    gate_up_kernel(ExpertsPlan p, T* inner, const T* x, const T* gate_up, const int32_t* ids) {
  __shared__ float parts[kTeams][kThreads], totals[kTeams];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int thread = threadIdx.x, hidden = p.hidden, size = p.size, first = blockIdx.y * kColumns;
  gate_up += checked(p, ids[blockIdx.x]) * 2 * size * hidden;
  x += blockIdx.x / unsigned(p.k) * p.x_stride;

  float sums[kTeams] = {};
#pragma unroll 1
  for (int at = thread * N; at < hidden; at += kThreads * N) {
    const Vector<T, N> input = load<N>(x + at);
    Vector<T, N> held[kTeams];
#pragma unroll
    for (int j = 0; j < kTeams; ++j)
      held[j] = stream_in<N>(gate_up + (j / kColumns * size + min(first + j % kColumns, size - 1)) * hidden + at);
#pragma unroll
    for (int j = 0; j < kTeams; ++j) sums[j] += dot(held[j], input);
  }
#pragma unroll
  for (int j = 0; j < kTeams; ++j) parts[j][thread] = sums[j];
  __syncthreads();
  float sum = 0;  // each team adds up one row
#pragma unroll
  for (int j = 0; j < kThreads; j += kTeam) sum += parts[thread / kTeam][j + thread % kTeam];
  sum = sum_for_first<kTeam>(sum);
  if (thread % kTeam == 0) totals[thread / kTeam] = sum;
  __syncthreads();
  if (thread < kColumns && first + thread < size)
    narrow(inner[int64_t(blockIdx.x) * size + first + thread], silu(totals[thread]) * totals[kColumns + thread]);
}

// kMembers threads take one element of the output: its row of each of the token's experts, laid end to end. They ask
// for those before they need the results of gate_up_kernel, which also reports a bad id.
constexpr int kMembers = 64;

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 4) down_kernel(ExpertsPlan p, Divisor size, T* out, const T* inner,
                                                           const T* down, const float* weights, const int32_t* ids) {
  constexpr int kAtOnce = 9;  // all of Qwen3.6's: 8 experts of 512, and the shared one
  constexpr int kVectors = kAtOnce * kMembers, kStaged = (kVectors + kThreads - 1) / kThreads;
  struct alignas(sizeof(Vector<T, N>)) Input : Vector<T, N> {};
  __shared__ Input inputs[kStaged * kThreads];
  __shared__ float factors[kStaged * kThreads];
  let_next_kernel_start();
  const int thread = threadIdx.x, member = thread % kMembers,
            element = blockIdx.y * (kThreads / kMembers) + thread / kMembers;
  const uint32_t length = p.k * p.size, last_expert = p.experts - 1, expert_stride = p.hidden * p.size;
  const int64_t first_pair = blockIdx.x * p.k;
  down += min(element, int(p.hidden) - 1) * p.size;
  inner += first_pair * p.size, weights += first_pair, ids += first_pair;

  float sum = 0;
#pragma unroll 1
  for (uint32_t base = 0; base < length; base += kVectors * N) {
    Vector<T, N> held[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const uint32_t at = base + (member + j * kMembers) * N;
      const uint64_t expert = min(uint32_t(ids[min(at, length - 1) / size]), last_expert);
      if (at < length) held[j] = stream_in<N>(down + expert * expert_stride + at % size);
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int j = 0; j < kStaged; ++j) {
      const uint32_t at = min(base + (thread + j * kThreads) * N, length - N);
      inputs[thread + j * kThreads] = {load<N>(inner + at)};
      factors[thread + j * kThreads] = weights[at / size];
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int vector = member + j * kMembers;
      if (base + vector * N < length) sum += factors[vector] * dot(held[j], inputs[vector]);
    }
    __syncthreads();
  }
  sum = sum_for_first<kMembers>(sum);
  if (member == 0 && element < p.hidden) narrow(out[blockIdx.x * p.hidden + element], sum);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(ExpertsPlan p, T* out, const T* results, const float* weights, const int64_t* places) {
  const int at = (blockIdx.y * kThreads + threadIdx.x) * N;
  if (at >= p.hidden) return;
  float sums[N] = {};
#pragma unroll 4
  for (int rank = 0; rank < p.k; ++rank) {
    const int64_t pair = blockIdx.x * p.k + rank;
    const Vector<T, N> result = load<N>(results + (places ? places[pair] : pair) * p.hidden + at);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += weights[pair] * result[i];
  }
  Vector<T, N> total = {};
#pragma unroll
  for (int i = 0; i < N; ++i) total.set(i, sums[i]);
  store(out + blockIdx.x * p.hidden + at, total);
}

}  // namespace

Error hot_path_direct_experts(const ExpertsPlan* plan, void* out, void* inner, const void* x, const void* gate_up,
                              const void* down, const float* weights, const int32_t* ids, Executor stream) {
  const ExpertsPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return with_width<T>({inner, x, gate_up, down}, {p.hidden, p.size, p.x_stride}, [&](auto width) {
      constexpr int N = decltype(width)::value;
      if (const Error error =
              launch<Start::kEarly>(gate_up_kernel<T, N>, dim3(p.tokens * p.k, ceil_div(p.size, kColumns)), kThreads,
                                    stream, p, (T*)inner, (const T*)x, (const T*)gate_up, ids))
        return error;
      return launch<Start::kEarly>(down_kernel<T, N>, dim3(p.tokens, ceil_div(p.hidden, kThreads / kMembers)), kThreads,
                                   stream, p, p.size, (T*)out, (const T*)inner, (const T*)down, weights, ids);
    });
  });
}

Error hot_path_sum_experts(const ExpertsPlan* plan, void* out, const void* results, const float* weights,
                           const int64_t* places, Executor stream) {
  const ExpertsPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return with_width<T>({out, results}, {p.hidden}, [&](auto width) {
      constexpr int N = decltype(width)::value;
      return launch(sum_kernel<T, N>, dim3(p.tokens, ceil_div(p.hidden, kThreads * N)), kThreads, stream, p, (T*)out,
                    (const T*)results, weights, places);
    });
  });
}
