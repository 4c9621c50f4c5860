// The gated delta rule. A head's state stays in a core's cache, so a prefill too goes token by token.
#include <cmath>

#include "dispatch.h"

using namespace hot_path;

namespace {

template <class T>
float scalar(const T* from) {
  return load(from, 1)[0];
}

Span span_of(const int32_t* slots, const Span* spans, int64_t index) {
  return spans ? spans[index] : Span{int32_t(index), slots[index] >= 0, slots[index], slots[index], 0};
}

// Convolves n channels of one span, from `first` on.
template <class T>
void convolve(const DeltaPlan& p, const DeltaTensors<T>& t, Span span, int64_t first, int n) {
  const int last = p.width - 1;
  float taps[kMaxConvWidth][kLanes] = {};
  Floats window[kMaxConvWidth] = {};
  for (int i = 0; i < n * p.width; ++i) taps[i % p.width][i / p.width] = scalar(t.conv + first * p.width + i);
  for (int i = 0; i < last && span.source >= 0; ++i)
    window[i] = load(t.history + span.source * p.history_stride + i * p.channels + first, n);
  for (int64_t row = span.start; row < span.start + span.length; ++row) {
    window[last] = load(t.qkv + row * p.qkv_stride + first, n);
    Floats total{};
    for (int i = 0; i <= last; ++i) total += load(taps[i]) * window[i];
    for (int i = 0; i < last; ++i) window[i] = window[i + 1];
    store(t.mixed + row * p.channels + first, silu(total), n);
  }
  for (int i = 0; i < last && span.target >= 0; ++i)
    store(t.history + span.target * p.history_stride + i * p.channels + first, window[i], n);
}

// Widens a query or a key, and returns one over its length.
template <class T>
float widen(float* to, const T* from, int64_t size) {
  Floats squares{};
  for_vectors(size, [&](int64_t i, int n) {
    const Floats x = load(from + i, n);
    store(to + i, x);
    squares += x * x;
  });
  return 1 / std::sqrt(sum(squares) + 1e-6f);
}

template <class T>
void advance(const DeltaPlan& p, const DeltaTensors<T>& t, Span span, int64_t head) {
  const int64_t keys = p.key_heads * p.key_size, size = p.value_size, start = head * p.key_size * size;
  const int64_t key_head = head / (p.heads / p.key_heads), vectors = (size + kLanes - 1) / kLanes;
  Floats state[kMaxValueSize / kLanes][kMaxKeySize], results[kMaxValueSize / kLanes];
  const auto for_cells = [&](int64_t slot, auto body) {
    for (int64_t v = 0; v < vectors; ++v)
      for (int64_t d = 0; d < p.key_size; ++d)
        body(state[v][d], slot * p.state_stride + start + d * size + v * kLanes,
             std::min<int>(kLanes, size - v * kLanes));
  };
  for_cells(span.source,
            [&](Floats& cell, int64_t at, int n) { cell = span.source < 0 ? Floats{} : load(t.state + at, n); });

  for (int64_t row = span.start; row < span.start + span.length; ++row) {
    const T* mixed = t.mixed + row * p.channels;
    float query[kMaxKeySize], key[kMaxKeySize];
    const float per_query = widen(query, mixed + key_head * p.key_size, p.key_size) / std::sqrt(float(p.key_size));
    const float per_key = widen(key, mixed + keys + key_head * p.key_size, p.key_size);
    const float step = scalar(t.a + row * p.a_stride + head) + t.dt_bias[head];
    const float decay =
        std::exp(-std::exp(t.a_log[head]) * (std::max(step, 0.f) + std::log1p(std::exp(-std::abs(step)))));
    const float beta = 1 / (1 + std::exp(-scalar(t.b + row * p.b_stride + head)));
    Floats squares{};
    for (int64_t v = 0; v < vectors; ++v) {
      const Floats value = load(mixed + 2 * keys + head * size + v * kLanes, std::min<int>(kLanes, size - v * kLanes));
      Floats recalled{}, result{};
      for (int64_t d = 0; d < p.key_size; ++d) recalled += key[d] * state[v][d];
      const Floats change = (value - recalled * (decay * per_key)) * (beta * per_key);
      for (int64_t d = 0; d < p.key_size; ++d)
        result += query[d] * (state[v][d] = state[v][d] * decay + key[d] * change);
      results[v] = result * per_query;
      squares += results[v] * results[v];
    }
    const float scale = 1 / std::sqrt(sum(squares) / size + p.epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const int n = std::min<int>(kLanes, size - i);
      const Floats gain = load(t.norm + i, n) * silu(load(t.z + row * p.z_stride + head * size + i, n));
      store(t.out + row * p.out_stride + head * size + i, results[i / kLanes] * scale * gain, n);
    }
  }
  if (span.target >= 0) for_cells(span.target, [&](Floats& cell, int64_t at, int n) { store(t.state + at, cell, n); });
}

}  // namespace

Error hot_path_delta_rule(const DeltaPlan* plan, const DeltaTensors<void>* tensors, Executor threads) {
  const DeltaPlan p = *plan;
  for (int64_t row = 0; tensors->slots && row < p.sequences; ++row)
    if (tensors->slots[row] >= p.slots) return "slots names a slot outside the pool";
  const int64_t vectors = (p.channels + kLanes - 1) / kLanes;
  const int64_t tokens = tensors->spans ? p.chunks * kChunk / p.sequences : 1;
  return with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    const DeltaTensors<T> t = typed<T>(*tensors);
    parallel_for(p.sequences * vectors, tokens * kLanes * p.width, threads, [=](int64_t task) {
      const int64_t first = task % vectors * kLanes;
      convolve(p, t, span_of(t.slots, t.spans, task / vectors), first, std::min<int64_t>(kLanes, p.channels - first));
    });
    parallel_for(p.sequences * p.heads, tokens * p.key_size * p.value_size, threads, [=](int64_t task) {
      const Span span = span_of(t.slots, t.spans, task / p.heads);
      if (span.length) return advance(p, t, span, task % p.heads);
      std::fill_n(t.out + span.start * p.out_stride + task % p.heads * p.value_size, p.value_size, T{});
    });
  });
}
