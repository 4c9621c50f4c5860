// What the kernels of the gated delta rule share. None uses a warp operation, so both paths run the same code.
//
// With q and k normalised, a token does this to a head's state S, [key_size, value_size]:
//   S *= decay;  u = beta * (v - k S);  S += k^T u;  result = q S / sqrt(key_size)
#pragma once

#include "device.cuh"

namespace hot_path {

template <class T>
Error advance_by_chunks(const DeltaPlan&, const DeltaTensors<T>&, Executor stream);

struct alignas(16) Quad {
  float at[4];
};

struct Gates {
  float decay, beta;
};

template <class T>
HOT_PATH_INLINE Gates gates_of(const DeltaPlan& p, const DeltaTensors<T>& t, int64_t row, int head) {
  const float step = widen(t.a[row * p.a_stride + head]) + t.dt_bias[head];
  const float softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
  return {expf(-expf(t.a_log[head]) * softplus), sigmoid(widen(t.b[row * p.b_stride + head]))};
}

HOT_PATH_INLINE float inverse_length(float squares) { return rsqrtf(squares + 1e-6f); }

// Where a value head's inputs start in a row of `mixed`.
struct Columns {
  int query, key, value;

  HOT_PATH_INLINE Columns(const DeltaPlan& p, int head) {
    const int keys = p.key_heads * p.key_size;
    query = head / (int(p.heads) / int(p.key_heads)) * p.key_size;
    key = keys + query;
    value = 2 * keys + head * p.value_size;
  }
};

// A chunk of a prefill: `count` tokens from `row` on, which are `offset` tokens into their span.
struct Chunk {
  Span span;
  int offset, count;
  int64_t row;
};

HOT_PATH_INLINE Chunk find_chunk(const DeltaPlan& p, const Span* spans, int index) {
  int low = 0;
  for (int high = p.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (spans[middle].first_chunk <= index ? low : high) = middle;
  }
  const Span span = spans[low];
  const int offset = (index - span.first_chunk) * kChunk;
  return {span, offset, min(kChunk, span.length - offset), int64_t(span.start) + offset};
}

}  // namespace hot_path
