// Causal attention for one sequence's new tokens, over its paged prefix and themselves, in one kernel and no scratch.
//
// A block takes kRows queries that share a KV head: consecutive tokens, each with all heads of the group. It passes
// over the keys a tile at a time with a running softmax. While the tensor cores multiply one tile's weights with its
// values, the threads compute the next tile's weights, and the tile after that is on its way from memory.
#include "warpgroup.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = 2 * kWarpgroup, kRows = 128;
constexpr int kTileBytes = 32768;  // of keys, or of values; each has two places

template <class T>
struct Tensors {
  T* out;
  const T *query, *key, *value, *key_cache, *value_cache;
  const int32_t* table;
};

#if HOT_PATH_WARPGROUPS

// kSize is the head size, padded with zeros to 128 or 256.
template <int kSize>
constexpr int kKeys = kTileBytes / 2 / kSize;

// The new tokens. Keys and values are both [tokens, size].
template <class T, int kSize>
struct Fresh {
  static constexpr bool kValuesTransposed = true;
  const PrefillPlan& p;
  const T *keys, *values;

  HOT_PATH_INLINE void copy(uint32_t to, const T* from, int64_t stride, int tile) const {
    constexpr int kPieces = kSize / 8, kStep = kThreads / kPieces;
    const int piece = threadIdx.x % kPieces, row = threadIdx.x / kPieces, token = tile * kKeys<kSize> + row;
    const int rows = piece * 8 < p.cache.head_size ? int(p.tokens) - token : 0;
    to += place(row, piece, kKeys<kSize>), from += token * stride + piece * 8;
#pragma unroll
    for (int i = 0; i < kKeys<kSize>; i += kStep) copy_piece(to + i * kRowBytes, from + i * stride, i < rows ? 16 : 0);
  }

  HOT_PATH_INLINE void copy_keys(uint32_t to, int tile) { copy(to, keys, p.key.outer, tile); }
  HOT_PATH_INLINE void copy_values(uint32_t to, int tile) { copy(to, values, p.value.outer, tile); }
};

// The prefix. In a tile a thread copies the key of one token, and the values of eight, so it needs one entry of the
// block table for each. It reads them a tile ahead. Slots past the end may hold NaN, and become zeros.
template <class T, int kSize>
struct Cached {
  static constexpr bool kValuesTransposed = false;
  static constexpr int kPairs = kKeys<kSize> / 16;  // of pieces, in a row of values
  const PrefillPlan& p;
  const int32_t* table;
  const T *keys, *values;
  int shift;
  uint32_t key_block, value_block;

  HOT_PATH_INLINE Cached(const PrefillPlan& p, const Tensors<T>& t, int kv_head)
      : p(p), table(t.table), shift(__ffs(int(p.cache.block_size)) - 1) {
    keys = t.key_cache + (kv_head * int(p.cache.head_size) << shift);
    values = t.value_cache + (kv_head * int(p.cache.head_size) << shift);
    key_block = look_up(key_row()), value_block = look_up(value_piece() * 8);
  }

  HOT_PATH_INLINE static int key_row() { return threadIdx.x % kKeys<kSize>; }
  HOT_PATH_INLINE static int value_piece() { return threadIdx.x / 16 % kPairs * 2 + threadIdx.x % 2; }
  HOT_PATH_INLINE uint32_t look_up(int token) const { return token < p.cached ? table[token >> shift] : 0; }
  HOT_PATH_INLINE int within_block(int token) const { return token & ((1 << shift) - 1); }

  HOT_PATH_INLINE void copy_keys(uint32_t to, int tile) {
    constexpr int kStep = kThreads / kKeys<kSize>;
    const int token = tile * kKeys<kSize> + key_row(), first = threadIdx.x / kKeys<kSize>;
    const int pieces = token < p.cached ? int(p.cache.head_size) / 8 : 0;
    const T* from = keys + key_block * p.cache.key_block_stride + ((first << shift) + within_block(token)) * 8;
#pragma unroll
    for (int i = 0; i < kSize / 8; i += kStep)
      copy_piece(to + place(key_row(), first + i, kKeys<kSize>), from + (i * 8 << shift), first + i < pieces ? 16 : 0);
    key_block = look_up(token + kKeys<kSize>);
  }

  // Eight neighbouring threads take two pieces from each of four rows, chosen so that they meet in no bank.
  HOT_PATH_INLINE void copy_values(uint32_t to, int tile) {
    constexpr int kStep = kThreads / 2 / kPairs;
    const int token = tile * kKeys<kSize> + value_piece() * 8, bytes = 2 * max(0, min(8, int(p.cached) - token));
    const int row = threadIdx.x / 16 / kPairs * 8 + (threadIdx.x & 6) + threadIdx.x / 8 % 2;
    const T* from = values + value_block * p.cache.value_block_stride + (row << shift) + within_block(token);
    to += place(row, value_piece(), kSize);
#pragma unroll
    for (int i = 0; i < kSize; i += kStep)
      copy_piece(to + i * kRowBytes, from + (i << shift), row + i < int(p.cache.head_size) ? bytes : 0);
    value_block = look_up(token + kKeys<kSize>);
  }
};

HOT_PATH_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The four threads that hold a row are neighbours.
template <class Op>
HOT_PATH_INLINE float over_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(~0u, value, 1));
  return op(value, __shfl_xor_sync(~0u, value, 2));
}

// A thread's part of two rows of the result.
template <class T, int kSize>
struct Attention {
  static constexpr int kTile = kKeys<kSize>, kHalves = kSize / 128;
  uint32_t queries, keys, values;  // in shared memory
  float scale;                     // to powers of two
  float sums[kHalves][64] = {}, largest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
  float scores[kTile / 2], decay[2];
  uint32_t weights[kTile / 4];

  HOT_PATH_INLINE void start_scores(int tile) {
    const uint64_t a = operand(queries), b = operand(keys + tile % 2 * kTileBytes);
    begin_products();
#pragma unroll
    for (int d = 0; d < kSize; d += 16) {
      multiply<T>(scores, advanced(a, d / kPanel * kRows * kRowBytes + d % kPanel * 2),
                  advanced(b, d / kPanel * kTile * kRowBytes + d % kPanel * 2), d > 0);
    }
    commit_products();
  }

  template <bool kTransposed>
  HOT_PATH_INLINE void start_sums(int tile) {
    const uint64_t b = operand(values + tile % 2 * kTileBytes, kTransposed ? kTile * kRowBytes : 16);
    begin_products();
#pragma unroll
    for (int key = 0; key < kTile; key += 16) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int offset = kTransposed ? (2 * half * kTile + key) * kRowBytes
                                       : (key / kPanel * kSize + half * 128) * kRowBytes + key % kPanel * 2;
        multiply_add<T, kTransposed>(sums[half], weights + key / 4, advanced(b, offset));
      }
    }
    commit_products();
  }

  HOT_PATH_INLINE void finish_sums() {
    await_products<0>();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) pin(sums[half]);
  }

  // Row h sees the keys before ends[h], and every row of the block those before `common`.
  HOT_PATH_INLINE void softmax(int tile, const int (&ends)[2], int common) {
    pin(scores);
    if ((tile + 1) * kTile > common) {
      const int first = tile * kTile + threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i)
        if (i / 4 * 8 + i % 2 >= ends[i / 2 % 2] - first) scores[i] = -INFINITY;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float top = -FLT_MAX;
#pragma unroll
      for (int i = 2 * h; i < kTile / 2; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(largest[h], over_row(top, Max()) * scale);
      decay[h] = power_of_two(largest[h] - top);
      largest[h] = top;
      total[h] *= decay[h];
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i)
      total[i / 2 % 2] += scores[i] = power_of_two(scores[i] * scale - largest[i / 2 % 2]);
    pin(scores);
  }

  HOT_PATH_INLINE void adopt_weights() {
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) weights[i] = pair_of<T>(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[half][i] *= decay[i / 2 % 2];
      pin(sums[half]);
    }
  }

  template <class Source>
  HOT_PATH_INLINE void pass(Source& source, int count, const int (&ends)[2], int common) {
    const int tiles = (count + kTile - 1) / kTile;
    const auto copy_ahead = [&](int tile) {
      source.copy_keys(keys + (tile + 1) % 2 * kTileBytes, tile + 1);
      source.copy_values(values + tile % 2 * kTileBytes, tile);
    };
    source.copy_keys(keys, 0);
    commit_copies();
    copy_ahead(0);
    commit_copies();
    await_copies<1>();
    start_scores(0);
    await_products<0>();
    softmax(0, ends, common);
    adopt_weights();
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      await_copies<0>();
      start_scores(tile);
      copy_ahead(tile);
      commit_copies();
      start_sums<Source::kValuesTransposed>(tile - 1);
      await_products<1>();
      softmax(tile, ends, common);
      finish_sums();
      adopt_weights();
    }
    await_copies<0>();
    start_sums<Source::kValuesTransposed>(tiles - 1);
    finish_sums();
    __syncthreads();
  }
};

#endif

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillPlan p, Tensors<T> t, Divisor group) {
#if HOT_PATH_WARPGROUPS
  // The last tokens see the most keys, so their blocks start first.
  const uint32_t kv_heads = p.cache.heads, kv_head = blockIdx.x % kv_heads, rows = p.tokens * group.value;
  const uint32_t first = (gridDim.x - 1 - blockIdx.x) / kv_heads * kRows, thread = threadIdx.x;
  const auto start_of = [&](uint32_t row, RowStrides strides) {
    return row / group * strides.outer + (kv_head * group.value + row % group) * strides.inner;
  };
  const uint32_t shared = shared_memory();
#pragma unroll 4
  for (uint32_t i = thread; i < kRows * kSize / 8; i += kThreads) {
    const uint32_t row = i / (kSize / 8), piece = i % (kSize / 8);
    copy_piece(shared + place(row, piece, kRows), t.query + start_of(min(first + row, rows - 1), p.query) + piece * 8,
               piece * 8 < p.cache.head_size ? 16 : 0);
  }

  Attention<T, kSize> attention;
  attention.queries = shared + thread / kWarpgroup * 64 * kRowBytes;
  attention.keys = shared + kRows * kSize * 2;
  attention.values = attention.keys + 2 * kTileBytes;
  attention.scale = p.scale * 1.44269504f;
  if (p.cached) {
    Cached<T, kSize> cached(p, t, kv_head);
    attention.pass(cached, p.cached, {int(p.cached), int(p.cached)}, p.cached);
  }
  const uint32_t mine = first + thread / 32 * 16 + thread % 32 / 4;
  Fresh<T, kSize> fresh = {p, t.key + kv_head * p.key.inner, t.value + kv_head * p.value.inner};
  attention.pass(fresh, min(first + kRows - 1, rows - 1) / group + 1,
                 {int(mine / group + 1), int((mine + 8) / group + 1)}, first / group + 1);

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float per_total = 1 / over_row(attention.total[h], Sum());
    if (mine + 8 * h >= rows) continue;
    T* to = t.out + start_of(mine + 8 * h, p.out) + thread % 4 * 2;
#pragma unroll
    for (int d = 0; d < kSize; d += 8) {
      const float* sums = attention.sums[d / 128] + d % 128 / 2 + 2 * h;
      if (d < p.cache.head_size)
        *reinterpret_cast<uint32_t*>(to + d) = pair_of<T>(sums[0] * per_total, sums[1] * per_total);
    }
  }
#else
  assert(!"libhot_path_hopper.so runs only on compute capability 9.0");
#endif
}

// A kernel of its own: an assertion is a call, and with one the compiler would wait after each matrix instruction.
__global__ void check_table_kernel(const int32_t* table, int64_t entries, int64_t blocks) {
  const int64_t entry = blockIdx.x * blockDim.x + threadIdx.x;
  assert((entry >= entries || (table[entry] >= 0 && table[entry] < blocks)) && "block_table leads outside the cache");
}

}  // namespace

Error hot_path_prefill_attention(const PrefillPlan* plan, void* out, const void* query, const void* key,
                                 const void* value, const void* key_cache, const void* value_cache,
                                 const int32_t* table, Executor stream) {
  const PrefillPlan& p = *plan;
  if (!aligned({out, query, key, value, key_cache, value_cache})) return "a tensor is not aligned to 16 bytes";
  return with_narrow_dtype(p, [&](auto type) {
    using T = decltype(type);
    const Tensors<T> t = {
        (T*)out, (const T*)query, (const T*)key, (const T*)value, (const T*)key_cache, (const T*)value_cache, table};
    const int64_t group = p.heads / p.cache.heads, size = p.cache.head_size <= 128 ? 128 : 256;
    const int64_t entries = ceil_div(p.cached, p.cache.block_size);
    if (const Error error = launch(check_table_kernel, dim3(ceil_div(entries, kThreads)), kThreads, stream, table,
                                   entries, p.cache.blocks))
      return error;
    return launch_large(size == 128 ? prefill_kernel<T, 128> : prefill_kernel<T, 256>,
                        ceil_div(p.tokens * group, kRows) * p.cache.heads, kThreads, kRows * size * 2 + 4 * kTileBytes,
                        stream, p, t, group);
  });
}
