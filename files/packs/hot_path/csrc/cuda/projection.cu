// A linear layer for a few tokens, where the time goes into reading weights and into starting.
#include "dots.cuh"

using namespace hot_path;

namespace {

constexpr int kAtOnce = 8;

// kMembers threads take one row of the weights, for all tokens. They ask for it before they need x.
template <class T, int N, int kMembers, int kTokens>
__global__ void __launch_bounds__(kDotThreads, kTokens == 1 ? 4 : 2)
    project_kernel(ProjectPlan p, T* out, const T* x, const T* weight) {
  let_next_kernel_start();
  const int member = threadIdx.x % kMembers, row = blockIdx.x * (kDotThreads / kMembers) + threadIdx.x / kMembers;
  const int depth = p.depth, tokens = p.tokens;
  weight += min(row, int(p.width) - 1) * p.depth;

  float sums[kTokens] = {};
#pragma unroll 1
  for (int base = 0; base < depth; base += kAtOnce * kMembers * N) {
    const auto at = [&](int j) { return base + (member + j * kMembers) * N; };
    Vector<T, N> held[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) held[j] = at(j) < depth ? stream_in<N>(weight + at(j)) : Vector<T, N>{};
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kAtOnce * kTokens; ++i) {
      const int j = i / kTokens, token = i % kTokens;
      const bool exists = at(j) < depth && token < tokens;
      sums[token] += dot(held[j], exists ? load<N>(x + token * p.x_stride + at(j)) : Vector<T, N>{});
    }
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    if (token == tokens) break;
    if (token) __syncthreads();
    const float sum = sum_for_first<kMembers>(sums[token]);
    if (member == 0 && row < p.width) narrow(out[token * p.out_stride + row], sum);
  }
}

template <class T, int N, int kMembers>
Error project(const ProjectPlan& p, T* out, const T* x, const T* weight, Executor stream) {
  const auto kernel = p.tokens == 1   ? project_kernel<T, N, kMembers, 1>
                      : p.tokens == 2 ? project_kernel<T, N, kMembers, 2>
                                      : project_kernel<T, N, kMembers, kMaxProjected>;
  return launch<Start::kEarly>(kernel, dim3(ceil_div(p.width, kDotThreads / kMembers)), kDotThreads, stream, p, out, x,
                               weight);
}

}  // namespace

Error hot_path_project(const ProjectPlan* plan, void* out, const void* x, const void* weight, Executor stream) {
  const ProjectPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return with_width<T>({x, weight}, {p.depth, p.x_stride}, [&](auto width) {
      constexpr int N = decltype(width)::value;
      const auto run = p.depth > kAtOnce * kTeam * N ? project<T, N, 2 * kTeam> : project<T, N, kTeam>;
      return run(p, (T*)out, (const T*)x, (const T*)weight, stream);
    });
  });
}
