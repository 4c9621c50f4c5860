// The gated delta rule: the convolution that comes first, and the recurrent form, which decodes.
#include "delta_rule.cuh"

using namespace hot_path;

namespace {

constexpr int kConvThreads = 128;

// A thread takes one channel of one chunk, of up to kTokens tokens. A narrower convolution has leading zeros in `taps`.
template <class T, int kTokens, int kWidth>
__global__ void __launch_bounds__(kConvThreads) convolve_kernel(DeltaPlan p, DeltaTensors<T> t) {
  wait_for_previous_kernel();  // first, since step_kernel reads z, b and a before it waits
  let_next_kernel_start();
  const int channel = blockIdx.y * kConvThreads + threadIdx.x, unused = kWidth - p.width;
  if (channel >= p.channels) return;
  Chunk chunk;
  if constexpr (kTokens == 1) {
    const int32_t slot = t.slots[blockIdx.x];
    assert(slot < p.slots && "slots names a slot outside the pool");
    if (slot < 0) return;
    chunk = {{int32_t(blockIdx.x), 1, slot, slot, 0}, 0, 1, blockIdx.x};
  } else {
    chunk = find_chunk(p, t.spans, blockIdx.x);
  }
  const Span& span = chunk.span;
  const T* rows = t.qkv + span.start * p.qkv_stride + channel;
  const auto input = [&](int token) {  // those before the span come from its history
    if (token >= 0) return widen(rows[token * p.qkv_stride]);
    return span.source < 0 ? 0.f
                           : t.history[span.source * p.history_stride + (p.width - 1 + token) * p.channels + channel];
  };

  float taps[kWidth], window[kWidth - 1 + kTokens], latest[kWidth - 1];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) taps[i] = i < unused ? 0 : widen(t.conv[channel * p.width + i - unused]);
#pragma unroll
  for (int i = 0; i < kWidth - 1; ++i) window[i] = i < unused ? 0 : input(chunk.offset + i - (kWidth - 1));
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    window[kWidth - 1 + i] = widen(rows[(chunk.offset + min(i, chunk.count - 1)) * p.qkv_stride]);

  // Only a span's first chunk reads its history, so that one replaces it.
  if (chunk.offset == 0 && span.target >= 0) {
#pragma unroll
    for (int i = 0; i < kWidth - 1; ++i)
      latest[i] = kTokens == 1 ? window[i + 1] : i < unused ? 0 : input(span.length + i - (kWidth - 1));
#pragma unroll
    for (int i = 0; i < kWidth - 1; ++i)
      if (i >= unused) t.history[span.target * p.history_stride + (i - unused) * p.channels + channel] = latest[i];
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) sum += taps[j] * window[i + j];
    if (i < chunk.count) narrow(t.mixed[(chunk.row + i) * p.channels + channel], silu(sum));
  }
}

template <class T, int kTokens>
Error convolve(const DeltaPlan& p, const DeltaTensors<T>& t, Executor stream) {
  return launch<Start::kEarly>(
      p.width <= 4 ? convolve_kernel<T, kTokens, 4> : convolve_kernel<T, kTokens, kMaxConvWidth>,
      dim3(p.chunks, ceil_div(p.channels, kConvThreads)), kConvThreads, stream, p, t);
}

constexpr int kThreads = 512, kMostSlices = 16;
constexpr int kHeld = 8;  // rows of the state that a thread keeps in registers; any others are read twice

// A block takes one head of one token. Threads form slices: each has a thread for every N columns of the state, and
// takes every slices-th row. Both products use the old state, since q S' = decay * q S + (q . k) u.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) step_kernel(DeltaPlan p, DeltaTensors<T> t) {
  __shared__ float by_key[kThreads * N], by_query[kThreads * N], products[3][kMostSlices], changes[kMaxValueSize];
  __shared__ Quad squares[kMaxValueSize / 4];
  __shared__ float decay;
  let_next_kernel_start();
  const int thread = threadIdx.x, head = blockIdx.y, key_size = p.key_size, value_size = p.value_size;
  const int64_t row = blockIdx.x, slot = t.slots[row];
  T* out = t.out + row * p.out_stride + head * value_size;
  if (slot < 0 || slot >= p.slots) {
    wait_for_previous_kernel();
    if (thread < value_size) narrow(out[thread], 0.f);
    return;
  }
  const int across = value_size / N, slices = min(kThreads / across, kMostSlices), column = thread % across * N;
  const int slice = thread / across, first = slice < slices ? slice : key_size;
  float* state = t.state + slot * p.state_stride + head * key_size * value_size + column;

  Vector<float, N> held[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    if (first + j * slices < key_size) held[j] = load<N>(state + (first + j * slices) * value_size);
  Gates gates = {};
  float gain = 0;
  if (thread < value_size) {
    gates = gates_of(p, t, row, head);
    gain = widen(t.norm[thread]) * silu(widen(t.z[row * p.z_stride + head * value_size + thread]));
  }
  wait_for_previous_kernel();

  const Columns columns(p, head);
  const T* mixed = t.mixed + row * p.channels;
  const float value = thread < value_size ? widen(mixed[columns.value + thread]) : 0;
  float keys[kHeld], queries[kHeld], key_sums[N] = {}, query_sums[N] = {}, kk = 0, qq = 0, qk = 0;
  const auto read = [&](float q, float k, const Vector<float, N>& s) {
    kk += k * k, qq += q * q, qk += q * k;
#pragma unroll
    for (int i = 0; i < N; ++i) key_sums[i] += k * s[i], query_sums[i] += q * s[i];
  };
#pragma unroll
  for (int j = 0; j < kHeld; ++j) {
    const int d = min(first + j * slices, key_size - 1);
    queries[j] = widen(mixed[columns.query + d]), keys[j] = widen(mixed[columns.key + d]);
  }
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    if (first + j * slices < key_size) read(queries[j], keys[j], held[j]);
#pragma unroll 1
  for (int d = first + kHeld * slices; d < key_size; d += slices)
    read(widen(mixed[columns.query + d]), widen(mixed[columns.key + d]), load<N>(state + d * value_size));
#pragma unroll
  for (int i = 0; i < N; ++i) by_key[thread * N + i] = key_sums[i], by_query[thread * N + i] = query_sums[i];
  if (column == 0 && slice < slices) products[0][slice] = kk, products[1][slice] = qq, products[2][slice] = qk;
  __syncthreads();

  float result = 0;
  if (thread < value_size) {
    float recalled = 0, answer = 0;
    kk = qq = qk = 0;
#pragma unroll 8
    for (int s = 0; s < slices; ++s) {
      recalled += by_key[s * value_size + thread], answer += by_query[s * value_size + thread];
      kk += products[0][s], qq += products[1][s], qk += products[2][s];
    }
    const float per_key = inverse_length(kk),
                change = gates.beta * (value - gates.decay * per_key * recalled) * per_key;
    result = (gates.decay * answer + qk * change) * inverse_length(qq) * rsqrtf(key_size);
    changes[thread] = change;
    if (thread == 0) decay = gates.decay;
  }
  if (thread < kMaxValueSize) squares[thread / 4].at[thread % 4] = result * result;
  __syncthreads();

  const auto write = [&](int d, float k, Vector<float, N> s) {
#pragma unroll
    for (int i = 0; i < N; ++i) s.set(i, decay * s[i] + k * changes[column + i]);
    store(state + d * value_size, s);
  };
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    if (first + j * slices < key_size) write(first + j * slices, keys[j], held[j]);
#pragma unroll 1
  for (int d = first + kHeld * slices; d < key_size; d += slices)
    write(d, widen(mixed[columns.key + d]), load<N>(state + d * value_size));

  if (thread >= value_size) return;
  float total = 0;
#pragma unroll 8
  for (int i = 0; i < (value_size + 3) / 4; ++i) {
    const Quad four = squares[i];
    total += (four.at[0] + four.at[1]) + (four.at[2] + four.at[3]);
  }
  narrow(out[thread], result * rsqrtf(total / value_size + p.epsilon) * gain);
}

}  // namespace

Error hot_path_delta_rule(const DeltaPlan* plan, const DeltaTensors<void>* tensors, Executor stream) {
  const DeltaPlan& p = *plan;
  return with_dtype(p, [&](auto type) -> Error {
    using T = decltype(type);
    const DeltaTensors<T> t = typed<T>(*tensors);
    if (const Error error = t.spans ? convolve<T, kChunk>(p, t, stream) : convolve<T, 1>(p, t, stream)) return error;
    if (t.spans) return advance_by_chunks(p, t, stream);
    return with_width<float>({t.state}, {p.value_size, p.state_stride}, [&](auto width) {
      return launch<Start::kEarly>(step_kernel<T, decltype(width)::value>, dim3(p.sequences, p.heads), kThreads, stream,
                                   p, t);
    });
  });
}
