// Rotary position embedding, in place.
#include "device.cuh"

using namespace hot_path;

namespace {

// A thread rotates N pairs of one head. They lie in two vectors: one from each half (NeoX), or two neighbours (GPT-J).
template <class T, int N, bool kNeox>
__global__ void rotary_kernel(RotaryPlan p, Divisor blocks_per_token, Divisor threads_per_head,
                              const int64_t* positions, T* query, T* key, const T* cos_sin) {
  const unsigned token = blockIdx.x / blocks_per_token, item = blockIdx.x % blocks_per_token * blockDim.x + threadIdx.x;
  const unsigned half = unsigned(p.rotary_dim) / 2, h = item / threads_per_head, pair = item % threads_per_head * N;
  if (h >= p.query_heads + p.key_heads) return;
  const int64_t position = positions[token];
  T* head = h < p.query_heads ? query + token * p.query_stride + h * p.query_head_stride
                              : key + token * p.key_stride + (h - p.query_heads) * p.key_head_stride;
  T* const places[2] = {head + (kNeox ? pair : 2 * pair), head + (kNeox ? half + pair : 2 * pair + N)};
  Vector<T, N> v[2] = {load<N>(places[0]), load<N>(places[1])};

  // Judged after the loads, so that they do not wait for the position.
  const bool valid = uint64_t(position) < uint64_t(p.max_position);
  const T* angles = cos_sin + (valid ? position : 0) * p.rotary_dim + pair;
  const Vector<T, N> cos = load<N>(angles), sin = load<N>(angles + half);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int a = kNeox ? i : 2 * i, b = kNeox ? N + i : 2 * i + 1;
    const float x = v[a / N][a % N], y = v[b / N][b % N];
    v[a / N].set(a % N, x * cos[i] - y * sin[i]);
    v[b / N].set(b % N, y * cos[i] + x * sin[i]);
  }
  store(places[0], v[0]);
  store(places[1], v[1]);
  assert(valid && "a position lies outside cos_sin_cache");
}

}  // namespace

Error hot_path_rotary_embedding(const RotaryPlan* plan, const int64_t* positions, void* query, void* key,
                                const void* cos_sin, Executor stream) {
  const RotaryPlan& p = *plan;
  const int64_t half = p.rotary_dim / 2, heads = p.query_heads + p.key_heads;
  if (heads == 0) return nullptr;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    const auto counts = {half, p.query_stride, p.query_head_stride, p.key_stride, p.key_head_stride};
    return with_width<T>({query, key, cos_sin}, counts, [&](auto width) {
      constexpr int N = decltype(width)::value;
      const int64_t items = heads * half / N;
      const unsigned per_token = ceil_div(items, 128), threads = threads_for(ceil_div(items, per_token), 128);
      return launch(p.neox ? rotary_kernel<T, N, true> : rotary_kernel<T, N, false>, dim3(p.tokens * per_token),
                    threads, stream, p, per_token, half / N, positions, (T*)query, (T*)key, (const T*)cos_sin);
    });
  });
}
