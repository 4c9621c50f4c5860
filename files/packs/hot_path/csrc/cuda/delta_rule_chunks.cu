// The chunked form of the gated delta rule, which prefills.
//
// Within a chunk, everything is linear in the state S at its start. With q and k as they are, not yet normalised:
//   R = v - from_key * (k S);   result = from_query * (q S) + to_result R;   S' = decay * S + k^T (to_state R)
// The five terms do not depend on S, so one kernel computes them for all chunks at once. The next walks each sequence.
#include "delta_rule.cuh"

namespace hot_path {
namespace {

constexpr int kThreads = kChunk * kChunk;

// A chunk's queries and keys, with zeros past its end and past key_size. The gap spreads rows over the banks.
struct Rows {
  Quad queries[kChunk][kMaxKeySize / 4 + 1], keys[kChunk][kMaxKeySize / 4 + 1];
};

// One thread's part of them, on the way from memory.
template <class T>
struct RowsPart {
  static constexpr int kStep = kThreads / kMaxKeySize;
  T queries[kChunk / kStep], keys[kChunk / kStep];

  HOT_PATH_INLINE void fetch(const DeltaPlan& p, const T* mixed, const Columns& columns, int count) {
    const int d = threadIdx.x % kMaxKeySize, channels = p.channels;
#pragma unroll
    for (int j = 0; j < kChunk / kStep; ++j) {
      const int token = threadIdx.x / kMaxKeySize + j * kStep;
      const bool exists = token < count && d < p.key_size;
      queries[j] = exists ? mixed[token * channels + columns.query + d] : T{};
      keys[j] = exists ? mixed[token * channels + columns.key + d] : T{};
    }
  }

  HOT_PATH_INLINE void put(Rows& rows) const {
    const int d = threadIdx.x % kMaxKeySize;
#pragma unroll
    for (int j = 0; j < kChunk / kStep; ++j) {
      const int token = threadIdx.x / kMaxKeySize + j * kStep;
      rows.queries[token][d / 4].at[d % 4] = widen(queries[j]);
      rows.keys[token][d / 4].at[d % 4] = widen(keys[j]);
    }
  }
};

// A block takes one chunk of one key head, and a thread the effect of token j on token i. Decays are multiplied up, and
// never taken as a difference of sums of logarithms, which loses digits and can give NaN.
template <class T>
__global__ void __launch_bounds__(kThreads) terms_kernel(DeltaPlan p, DeltaTensors<T> t) {
  __shared__ Rows rows;
  __shared__ Gates gates[kChunk];
  __shared__ float per_key[kChunk], among_keys[kChunk][kChunk], attention[kChunk][kChunk], solved[kChunk][kChunk];
  const int thread = threadIdx.x, i = thread / kChunk, j = thread % kChunk, group = int(p.heads) / int(p.key_heads);
  const Chunk chunk = find_chunk(p, t.spans, blockIdx.x);
  RowsPart<T> part;
  part.fetch(p, t.mixed + chunk.row * p.channels, Columns(p, blockIdx.y * group), chunk.count);
  part.put(rows);
  __syncthreads();

  float kk = 0, qk = 0, qq = 0;
#pragma unroll 4
  for (int d = 0; d < (p.key_size + 3) / 4; ++d) {
    const Quad q = rows.queries[i][d], k = rows.keys[i][d], other = rows.keys[j][d];
#pragma unroll
    for (int e = 0; e < 4; ++e) kk += k.at[e] * other.at[e], qk += q.at[e] * other.at[e], qq += q.at[e] * q.at[e];
  }
  if (i == j) per_key[i] = inverse_length(kk);
  const float per_query = inverse_length(qq) * rsqrtf(p.key_size);

  for (int head = blockIdx.y * group; head < (blockIdx.y + 1) * group; ++head) {
    if (thread < kChunk) gates[j] = j < chunk.count ? gates_of(p, t, chunk.row + j, head) : Gates{1, 0};
    __syncthreads();
    float between = 1, before = 1, after = 1;
#pragma unroll
    for (int m = 0; m < kChunk; ++m) {
      const float decay = gates[m].decay;
      between *= j < m && m <= i ? decay : 1;
      before *= m <= i ? decay : 1;
      after *= m > i ? decay : 1;
    }
    among_keys[i][j] = j < i ? gates[i].beta * between * per_key[i] * per_key[j] * kk : 0;
    attention[i][j] = j <= i ? between * per_query * per_key[j] * qk : 0;
    __syncthreads();

    if (thread < kChunk) {  // column j of the solution of (1 + among_keys) X = beta
      float x[kChunk];
#pragma unroll
      for (int row = 0; row < kChunk; ++row) {
        x[row] = row == j ? gates[j].beta : 0;
#pragma unroll
        for (int m = 0; m < row; ++m) x[row] -= among_keys[row][m] * x[m];
      }
#pragma unroll
      for (int row = 0; row < kChunk; ++row) solved[row][j] = x[row];
    }
    __syncthreads();

    float to_result = 0;
#pragma unroll
    for (int m = 0; m < kChunk; ++m) to_result += attention[i][m] * solved[m][j];
    Terms& terms = *terms_of(p, t, blockIdx.x, head);
    terms.to_result[i][j] = to_result;
    terms.to_state[i][j] = after * per_key[i] * solved[i][j];
    if (j == 0) terms.from_key[i] = before * per_key[i], terms.from_query[i] = before * per_query;
    if (thread == kThreads - 1) *reinterpret_cast<Quad*>(&terms.decay) = {{before}};  // it is read as 16 bytes
  }
}

// A block takes kColumns columns of one head's state through a sequence. A thread keeps kOwned rows of one column in
// registers, and is responsible for that column of kTokens tokens.
constexpr int kColumns = 32, kSlices = kThreads / kColumns, kOwned = kMaxKeySize / kSlices, kTokens = kChunk / kSlices;

template <class T>
__global__ void __launch_bounds__(kThreads) walk_kernel(DeltaPlan p, DeltaTensors<T> t) {
  __shared__ Rows rows;
  __shared__ Terms terms;
  __shared__ float parts[kSlices][kChunk][kColumns], surprises[kChunk][kColumns], changes[kChunk][kColumns];
  const int thread = threadIdx.x, lane = thread % kColumns, slice = thread / kColumns, head = blockIdx.y;
  const int key_size = p.key_size, value_size = p.value_size, column = blockIdx.z * kColumns + lane;
  const bool live = column < value_size;
  const Span span = t.spans[blockIdx.x];
  const Columns columns(p, head);
  const auto cell = [&](int slot, int i) {
    return t.state + slot * p.state_stride + (head * key_size + slice * kOwned + i) * value_size + column;
  };
  float state[kOwned];
#pragma unroll
  for (int i = 0; i < kOwned; ++i)
    state[i] = span.source >= 0 && live && slice * kOwned + i < key_size ? *cell(span.source, i) : 0;

  constexpr int kTermCount = 2 * kThreads + 2 * kChunk + 1;
  RowsPart<T> next_rows;
  T next_values[kTokens];
  float next_terms[3];
  const auto fetch = [&](int offset) {
    const T* mixed = t.mixed + (int64_t(span.start) + offset) * p.channels;
    const float* from = &terms_of(p, t, span.first_chunk + offset / kChunk, head)->to_result[0][0];
    next_rows.fetch(p, mixed, columns, span.length - offset);
#pragma unroll
    for (int j = 0; j < kTokens; ++j) {
      const int token = slice * kTokens + j;
      next_values[j] = live && offset + token < span.length ? mixed[token * p.channels + columns.value + column] : T{};
    }
#pragma unroll
    for (int j = 0; j < 3; ++j) next_terms[j] = from[min(thread + j * kThreads, kTermCount - 1)];
  };
  const auto multiply = [&](const Quad(&factors)[kChunk][kMaxKeySize / 4 + 1]) {
    float sums[kChunk] = {};
#pragma unroll
    for (int i = 0; i < kOwned; i += 4) {
#pragma unroll
      for (int token = 0; token < kChunk; ++token) {
        const Quad factor = factors[token][(slice * kOwned + i) / 4];
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[token] += factor.at[e] * state[i + e];
      }
    }
#pragma unroll
    for (int token = 0; token < kChunk; ++token) parts[slice][token][lane] = sums[token];
  };
  const auto product = [&](int token) {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < kSlices; ++s) sum += parts[s][token][lane];
    return sum;
  };

  fetch(0);
#pragma unroll 1
  for (int offset = 0; offset < span.length; offset += kChunk) {
    float values[kTokens], results[kTokens] = {}, change[kTokens] = {};
    next_rows.put(rows);
#pragma unroll
    for (int j = 0; j < kTokens; ++j) values[j] = widen(next_values[j]);
#pragma unroll
    for (int j = 0; j < 3; ++j)
      if (thread + j * kThreads < kTermCount) reinterpret_cast<float*>(&terms)[thread + j * kThreads] = next_terms[j];
    if (offset + kChunk < span.length) fetch(offset + kChunk);
    __syncthreads();

    multiply(rows.keys);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kTokens; ++j) {
      const int token = slice * kTokens + j;
      surprises[token][lane] = values[j] - terms.from_key[token] * product(token);
    }
    __syncthreads();

#pragma unroll
    for (int m = 0; m < kChunk; ++m) {
      const float surprise = surprises[m][lane];
#pragma unroll
      for (int j = 0; j < kTokens; ++j) {
        results[j] += terms.to_result[slice * kTokens + j][m] * surprise;
        change[j] += terms.to_state[slice * kTokens + j][m] * surprise;
      }
    }
    multiply(rows.queries);
#pragma unroll
    for (int j = 0; j < kTokens; ++j) changes[slice * kTokens + j][lane] = change[j];
    __syncthreads();

    float* to = results_of(p, t, span.first_chunk + offset / kChunk, head) + column;
#pragma unroll
    for (int j = 0; j < kTokens; ++j) {
      const int token = slice * kTokens + j;
      if (live) to[token * value_size] = results[j] + terms.from_query[token] * product(token);
    }
#pragma unroll
    for (int i = 0; i < kOwned; ++i) state[i] *= terms.decay;
#pragma unroll
    for (int token = 0; token < kChunk; ++token) {
      const float amount = changes[token][lane];
#pragma unroll
      for (int i = 0; i < kOwned; i += 4) {
        const Quad key = rows.keys[token][(slice * kOwned + i) / 4];
#pragma unroll
        for (int e = 0; e < 4; ++e) state[i + e] += key.at[e] * amount;
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwned; ++i)
    if (span.target >= 0 && live && slice * kOwned + i < key_size) *cell(span.target, i) = state[i];
}

// A block takes one chunk of one head, with kChunk threads for each token.
template <class T>
__global__ void __launch_bounds__(kThreads) gated_norm_kernel(DeltaPlan p, DeltaTensors<T> t) {
  __shared__ float squares[kChunk][kChunk];
  const int token = threadIdx.x / kChunk, member = threadIdx.x % kChunk, size = p.value_size;
  const Chunk chunk = find_chunk(p, t.spans, blockIdx.x);
  const float* __restrict__ results = results_of(p, t, blockIdx.x, blockIdx.y) + token * size;
  float sum = 0;
#pragma unroll 8
  for (int d = member; d < size; d += kChunk) sum += results[d] * results[d];
  squares[token][member] = sum;
  __syncthreads();
  if (token >= chunk.count) return;
  sum = 0;
#pragma unroll
  for (int m = 0; m < kChunk; ++m) sum += squares[token][m];
  const float scale = rsqrtf(sum / size + p.epsilon);
  const T* __restrict__ z = t.z + (chunk.row + token) * p.z_stride + blockIdx.y * size;
  T* __restrict__ out = t.out + (chunk.row + token) * p.out_stride + blockIdx.y * size;
#pragma unroll 8
  for (int d = member; d < size; d += kChunk) narrow(out[d], results[d] * scale * widen(t.norm[d]) * silu(widen(z[d])));
}

template <class T>
Error walk(const DeltaPlan& p, const DeltaTensors<T>& t, Executor stream) {
  if constexpr (kOldestSm >= 800 && sizeof(T) == 2) {
    if (p.key_size == kMaxKeySize && p.value_size % kWalkColumns == 0 && aligned({t.mixed, t.work}))
      return walk_on_tensor_cores(p, t, stream);
  }
  return launch(walk_kernel<T>, dim3(p.sequences, p.heads, ceil_div(p.value_size, kColumns)), kThreads, stream, p, t);
}

}  // namespace

template <class T>
Error advance_by_chunks(const DeltaPlan& p, const DeltaTensors<T>& t, Executor stream) {
  if (const Error error = launch(terms_kernel<T>, dim3(p.chunks, p.key_heads), kThreads, stream, p, t)) return error;
  if (const Error error = walk(p, t, stream)) return error;
  return launch(gated_norm_kernel<T>, dim3(p.chunks, p.heads), kThreads, stream, p, t);
}

template Error advance_by_chunks(const DeltaPlan&, const DeltaTensors<float>&, Executor);
template Error advance_by_chunks(const DeltaPlan&, const DeltaTensors<__half>&, Executor);
template Error advance_by_chunks(const DeltaPlan&, const DeltaTensors<Bfloat16>&, Executor);

}  // namespace hot_path
