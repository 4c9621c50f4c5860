// Normalisation and activation.
#include <algorithm>

#include "device.cuh"

using namespace hot_path;

namespace {

constexpr int kSiluThreads = 128;
constexpr int kHeld = 2;  // vectors of a row that a thread keeps in registers between the two passes of a norm

HOT_PATH_INLINE int64_t row_start(unsigned row, const Divisor& inner, RowStrides strides) {
  return row / inner * strides.outer + row % inner * strides.inner;
}

// One block a row: a = norm(b), or with kAdd, b += a and then a = norm(b).
template <class T, int N, bool kAdd>
__global__ void __launch_bounds__(kMaxThreads)
    norm_kernel(RowPlan p, Divisor inner, float per_element, T* a, T* b, const T* weight) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  a += row_start(blockIdx.x, inner, p.a);
  b += row_start(blockIdx.x, inner, p.b);
  const int width = p.width, first = threadIdx.x * N, step = blockDim.x * N;
  float squares[1] = {0};
  const auto gather = [&](int at, Vector<T, N>& x, const Vector<T, N>& addend) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kAdd) x.set(i, x[i] + addend[i]);
      squares[0] += x[i] * x[i];
    }
    if (kAdd) store(b + at, x);
  };

  Vector<T, N> held[kHeld], addends[kHeld], weights[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j) {
    const int at = first + j * step;
    if (at >= width) continue;
    held[j] = load<N>(b + at);
    if (kAdd) addends[j] = load<N>(a + at);
    weights[j] = load<N>(weight + at);
  }
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    if (first + j * step < width) gather(first + j * step, held[j], addends[j]);
#pragma unroll 1
  for (int at = first + kHeld * step; at < width; at += step) {
    Vector<T, N> x = load<N>(b + at);
    gather(at, x, kAdd ? load<N>(a + at) : x);
  }

  block_reduce(squares, 0, Sum());
  const float scale = rsqrtf(squares[0] * per_element + p.epsilon);
  const auto scatter = [&](int at, Vector<T, N> x, const Vector<T, N>& w) {
#pragma unroll
    for (int i = 0; i < N; ++i) x.set(i, x[i] * scale * w[i]);
    store(a + at, x);
  };
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    if (first + j * step < width) scatter(first + j * step, held[j], weights[j]);
#pragma unroll 1
  for (int at = first + kHeld * step; at < width; at += step) scatter(at, load<N>(b + at), load<N>(weight + at));
}

template <bool kAdd>
Error norm(const RowPlan& p, void* a, void* b, const void* weight, Executor stream) {
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return with_width<T>({a, b, weight}, {p.width, p.a.outer, p.a.inner, p.b.outer, p.b.inner}, [&](auto width) {
      constexpr int N = decltype(width)::value;
      const unsigned threads = threads_for(ceil_div(p.width, N * kHeld), kMaxThreads);
      return launch<Start::kEarly>(norm_kernel<T, N, kAdd>, dim3(p.rows), threads, stream, p, p.inner, 1.f / p.width,
                                   (T*)a, (T*)b, (const T*)weight);
    });
  });
}

// blockIdx is (part of a row, inner row, outer row). It takes few parameters: for one token, reading them shows.
template <class T, int N>
__global__ void silu_and_mul_kernel(T* out, const T* input, RowStrides to, RowStrides from, unsigned width) {
  const unsigned at = (blockIdx.x * kSiluThreads + threadIdx.x) * N;
  if (at >= width) return;
  input += blockIdx.z * from.outer + blockIdx.y * from.inner + at;
  out += blockIdx.z * to.outer + blockIdx.y * to.inner + at;
  Vector<T, N> gate = load<N>(input);
  const Vector<T, N> up = load<N>(input + width);
#pragma unroll
  for (int i = 0; i < N; ++i) gate.set(i, silu(gate[i]) * up[i]);
  store(out, gate);
}

template <class T, int N>
Error silu_and_mul(const RowPlan& p, T* out, const T* input, Executor stream) {
  constexpr int64_t kMostBlocks = 65535;  // in y and in z
  const int64_t outer = p.rows ? p.rows / p.inner : 0;
  for (int64_t z = 0; z < outer; z += kMostBlocks) {
    for (int64_t y = 0; y < p.inner; y += kMostBlocks) {
      const dim3 grid(ceil_div(p.width, N * kSiluThreads), std::min(p.inner - y, kMostBlocks),
                      std::min(outer - z, kMostBlocks));
      if (const Error error =
              launch(silu_and_mul_kernel<T, N>, grid, threads_for(p.width / N, kSiluThreads), stream,
                     out + z * p.a.outer + y * p.a.inner, input + z * p.b.outer + y * p.b.inner, p.a, p.b, p.width))
        return error;
    }
  }
  return nullptr;
}

}  // namespace

const char* hot_path_device() { return "cuda"; }

const char* hot_path_variant() { return HOT_PATH_NVIDIA ? "nvidia" : "portable"; }

Error hot_path_launch_all(const Launch* launches, uintptr_t count, uintptr_t* at, Executor stream) {
  return launch_all(launches, count, *at, stream);
}

Error hot_path_rms_norm(const RowPlan* plan, void* out, const void* input, const void* weight, Executor stream) {
  return norm<false>(*plan, out, const_cast<void*>(input), weight, stream);
}

Error hot_path_fused_add_rms_norm(const RowPlan* plan, void* input, void* residual, const void* weight,
                                  Executor stream) {
  return norm<true>(*plan, input, residual, weight, stream);
}

Error hot_path_silu_and_mul(const RowPlan* plan, void* out, const void* input, Executor stream) {
  const RowPlan& p = *plan;
  return with_dtype(p, [&](auto type) {
    using T = decltype(type);
    return with_width<T>({out, input}, {p.width, p.a.outer, p.a.inner, p.b.outer, p.b.inner}, [&](auto width) {
      return silu_and_mul<T, decltype(width)::value>(p, (T*)out, (const T*)input, stream);
    });
  });
}
