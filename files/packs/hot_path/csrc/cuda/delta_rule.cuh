// What the kernels of the gated delta rule share.
//
// With q and k normalised, a token does this to a head's state S, [key_size, value_size]:
//   S *= decay;  u = beta * (v - k S);  S += k^T u;  result = q S / sqrt(key_size)
#pragma once

#include "device.cuh"

namespace hot_path {

template <class T>
Error advance_by_chunks(const DeltaPlan&, const DeltaTensors<T>&, Executor stream);

// The walk of that, for 16-bit types, keys of kMaxKeySize and values of a multiple of kWalkColumns.
constexpr int kWalkColumns = 32;
template <class T>
Error walk_on_tensor_cores(const DeltaPlan&, const DeltaTensors<T>&, Executor stream);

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

// delta_rule_chunks.cu explains these.
struct alignas(16) Terms {
  float to_result[kChunk][kChunk], to_state[kChunk][kChunk], from_key[kChunk], from_query[kChunk], decay, gap[31];
};
static_assert(sizeof(Terms) == 4 * kChunk * (2 * kChunk + 4), "abi.h states this size");

template <class T>
HOT_PATH_INLINE Terms* terms_of(const DeltaPlan& p, const DeltaTensors<T>& t, int64_t chunk, int head) {
  return reinterpret_cast<Terms*>(t.work) + chunk * p.heads + head;
}

// A chunk's results before the norm, [kChunk, value_size]. They stay float32: in float16 the small ones would vanish.
template <class T>
HOT_PATH_INLINE float* results_of(const DeltaPlan& p, const DeltaTensors<T>& t, int64_t chunk, int head) {
  return reinterpret_cast<float*>(terms_of(p, t, p.chunks, 0)) + (chunk * p.heads + head) * kChunk * p.value_size;
}

}  // namespace hot_path
