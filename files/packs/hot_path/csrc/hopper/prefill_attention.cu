// Causal attention for one sequence's new tokens, over its paged prefix and themselves.
//
// A block takes kRows queries that share a KV head: consecutive tokens, each with all heads of the group. It passes
// over the keys a tile at a time with a running softmax. One warpgroup only copies tiles from memory, and two compute.
// While the tensor cores multiply one tile's weights with its values, those compute the next tile's weights.
//
// Where that makes too few blocks, the prefix is split among several, and a second kernel merges their results.
#include "warpgroup.cuh"

using namespace hot_path;

namespace {

constexpr int kComputers = 2 * kWarpgroup, kThreads = kComputers + kWarpgroup, kRows = 128;
constexpr int kTileBytes = 32768;  // of keys, or of values; each has two places

template <class T>
struct Tensors {
  T* out;
  const T *query, *key, *value, *key_cache, *value_cache;
  const int32_t* table;
  float *means, *weights;  // of the splits, [splits, tokens, heads, head size]; and the log2 of each row's total
};

#if HOT_PATH_WARPGROUPS

// kSize is the head size, padded with zeros to 128 or 256.
template <int kSize>
constexpr int kKeys = kTileBytes / 2 / kSize;

// The two places for tiles of keys, or of values. Tiles are numbered over both passes.
struct Places {
  uint32_t tiles, signals;

  HOT_PATH_INLINE uint32_t at(uint32_t number) const { return tiles + number % 2 * kTileBytes; }
  HOT_PATH_INLINE Signal full(uint32_t number) const { return {signals + number % 2 * 8}; }
  HOT_PATH_INLINE Signal vacant(uint32_t number) const { return {signals + 16 + number % 2 * 8}; }

  HOT_PATH_INLINE void set_up(uint32_t number) const {
    full(number).set_up(kWarpgroup);
    vacant(number).set_up(kComputers);
  }

  template <class Copy>
  HOT_PATH_INLINE void fill(uint32_t number, Copy copy) const {
    if (number >= 2) vacant(number).await(number / 2 - 1);
    copy(at(number));
    full(number).arrive_after_copies();
  }

  HOT_PATH_INLINE uint32_t take(uint32_t number) const {
    full(number).await(number / 2);
    show_copies();
    return at(number);
  }

  HOT_PATH_INLINE void give_back(uint32_t number) const { vacant(number).arrive(); }
};

HOT_PATH_INLINE uint32_t copier() { return threadIdx.x - kComputers; }

// The new tokens. Keys and values are both [tokens, size].
template <class T, int kSize>
struct Fresh {
  static constexpr bool kValuesTransposed = true;
  const PrefillPlan& p;
  const T *keys, *values;

  HOT_PATH_INLINE void copy(uint32_t to, const T* from, int64_t stride, int tile) const {
    constexpr int kPieces = kSize / 8, kStep = kWarpgroup / kPieces;
    const int piece = copier() % kPieces, row = copier() / kPieces, token = tile * kKeys<kSize> + row;
    const int rows = piece * 8 < p.cache.head_size ? int(p.tokens) - token : 0;
    from += token * stride + piece * 8;
#pragma unroll 4
    for (int i = 0; i < kKeys<kSize>; i += kStep, from += kStep * stride)
      copy_piece(to + place(row + i, piece, kKeys<kSize>), from, i < rows ? 16 : 0);
  }

  // The elements from `d` on of all keys, and half of the elements of the values from `key` on.
  HOT_PATH_INLINE static uint64_t key_operand(uint32_t tile, int d) {
    return advanced(operand(tile), d / kPanel * kKeys<kSize> * kRowBytes + d % kPanel * 2);
  }
  HOT_PATH_INLINE static uint64_t value_operand(uint32_t tile, int key, int half) {
    return advanced(operand(tile, kKeys<kSize> * kRowBytes), (2 * half * kKeys<kSize> + key) * kRowBytes);
  }

  HOT_PATH_INLINE void copy_keys(uint32_t to, int tile) { copy(to, keys, p.key.outer, tile); }
  HOT_PATH_INLINE void copy_values(uint32_t to, int tile) { copy(to, values, p.value.outer, tile); }
};

// A split of the prefix. In a tile a thread copies the key of one token, and for each 64 tokens the values of eight.
// It reads their entries of the block table a tile ahead. Slots past the end may hold NaN, and become zeros.
template <class T, int kSize>
struct Cached {
  static constexpr bool kValuesTransposed = false;
  static constexpr int kTile = kKeys<kSize>;
  const PrefillPlan& p;
  const int32_t* table;
  const T *keys, *values;
  int shift, count;
  uint32_t key_block, value_blocks[kTile / 64];

  HOT_PATH_INLINE Cached(const PrefillPlan& p, const Tensors<T>& t, int kv_head, int begin, int count)
      : p(p), shift(__ffs(int(p.cache.block_size)) - 1), count(count) {
    table = t.table + (begin >> shift);
    keys = t.key_cache + (kv_head * int(p.cache.head_size) << shift);
    values = t.value_cache + (kv_head * int(p.cache.head_size) << shift);
    key_block = look_up(copier() % kTile);
#pragma unroll
    for (int j = 0; j < kTile / 64; ++j) value_blocks[j] = look_up(first_value(j));
  }

  HOT_PATH_INLINE static int first_value(int j) { return j * 64 + copier() / 32 * 16 + copier() % 2 * 8; }
  HOT_PATH_INLINE uint32_t look_up(int token) const { return token < count ? table[token >> shift] : 0; }
  HOT_PATH_INLINE int within_block(int token) const { return token & ((1 << shift) - 1); }

  HOT_PATH_INLINE static uint64_t key_operand(uint32_t tile, int d) {
    return advanced(operand_in_eights(tile, kTile * 16), d * kTile * 2);
  }
  HOT_PATH_INLINE static uint64_t value_operand(uint32_t tile, int key, int half) {
    return advanced(operand_in_sixteens(tile), key * kSize * 2 + half * 128 * 32);
  }

  HOT_PATH_INLINE void copy_keys(uint32_t to, int tile) {
    constexpr int kStep = kWarpgroup / kTile;
    const int token = tile * kTile + copier() % kTile, first = copier() / kTile;
    const int pieces = token < count ? int(p.cache.head_size) / 8 - first : 0;
    const T* from = keys + key_block * p.cache.key_block_stride + ((first << shift) + within_block(token)) * 8;
    key_block = look_up(token + kTile);
#pragma unroll 4
    for (int i = 0; i < kSize / 8; i += kStep, from += kStep * 8 << shift)
      copy_piece(to + (i * kTile + copier()) * 16, from, i < pieces ? 16 : 0);
  }

  HOT_PATH_INLINE void copy_values(uint32_t to, int tile) {
    const int row = copier() % 32 / 2, rows = int(p.cache.head_size) - row;
    to += row * 32 + (copier() ^ row / 4) % 2 * 16;
#pragma unroll
    for (int j = 0; j < kTile / 64; ++j) {
      const int token = tile * kTile + first_value(j), bytes = 2 * max(0, min(8, count - token));
      const T* from = values + value_blocks[j] * p.cache.value_block_stride + (row << shift) + within_block(token);
      value_blocks[j] = look_up(token + kTile);
#pragma unroll 4
      for (int i = 0; i < kSize; i += 16, from += 16 << shift)
        copy_piece(to + (first_value(j) / 16 * kSize + i) * 32, from, i < rows ? bytes : 0);
    }
  }
};

// Copies tiles in the order in which they are needed. The first has the number `done`.
template <class Source>
HOT_PATH_INLINE void supply(Source source, const Places& keys, const Places& values, int done, int tiles) {
#pragma unroll 1
  for (int tile = 0; tile <= tiles; ++tile) {
    if (tile < tiles) keys.fill(done + tile, [&](uint32_t to) { source.copy_keys(to, tile); });
    if (tile > 0) values.fill(done + tile - 1, [&](uint32_t to) { source.copy_values(to, tile - 1); });
  }
}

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
  uint32_t queries;  // in shared memory
  Places keys, values;
  float scale;  // to powers of two
  float sums[kHalves][64] = {}, largest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
  float scores[kTile / 2], decay[2];
  uint32_t weights[kTile / 4];

  template <class Source>
  HOT_PATH_INLINE void start_scores(uint32_t tile) {
    const uint64_t a = operand(queries);
    begin_products();
#pragma unroll
    for (int d = 0; d < kSize; d += 16) {
      multiply<T>(scores, advanced(a, d / kPanel * kRows * kRowBytes + d % kPanel * 2),
                  Source::key_operand(tile, d), d > 0);
    }
    commit_products();
  }

  template <class Source>
  HOT_PATH_INLINE void start_sums(uint32_t tile) {
    begin_products();
#pragma unroll
    for (int key = 0; key < kTile; key += 16) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        multiply_add<T, Source::kValuesTransposed>(sums[half], weights + key / 4,
                                                   Source::value_operand(tile, key, half));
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
    if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) {  // far into a context, a new largest score is rare
#pragma unroll
      for (int i = 0; i < kHalves * 64; ++i) sums[i / 64][i % 64] *= decay[i / 2 % 2];
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) pin(sums[half]);
  }

  template <class Source>
  HOT_PATH_INLINE void pass(int done, int tiles, const int (&ends)[2], int common) {
    start_scores<Source>(keys.take(done));
    await_products<0>();
    keys.give_back(done);
    softmax(0, ends, common);
    adopt_weights();
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      start_scores<Source>(keys.take(done + tile));
      start_sums<Source>(values.take(done + tile - 1));
      await_products<1>();
      keys.give_back(done + tile);
      softmax(tile, ends, common);
      finish_sums();
      values.give_back(done + tile - 1);
      adopt_weights();
    }
    start_sums<Source>(values.take(done + tiles - 1));
    finish_sums();
    values.give_back(done + tiles - 1);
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
  __shared__ uint64_t signals[8];
  const uint32_t shared = shared_memory(), first_signal = __cvta_generic_to_shared(signals);
  const Places keys = {shared + kRows * kSize * 2, first_signal};
  const Places values = {keys.tiles + 2 * kTileBytes, first_signal + 32};
  if (thread < 2) keys.set_up(thread), values.set_up(thread);
  if (thread < kComputers) {
#pragma unroll 4
    for (uint32_t i = thread; i < kRows * kSize / 8; i += kComputers) {
      const uint32_t row = i / (kSize / 8), piece = i % (kSize / 8);
      copy_piece(shared + place(row, piece, kRows), t.query + start_of(min(first + row, rows - 1), p.query) + piece * 8,
                 piece * 8 < p.cache.head_size ? 16 : 0);
    }
    commit_copies();
  }
  await_copies<0>();

  const int begin = blockIdx.y * p.split_tokens, cached = min(p.split_tokens, p.cached - begin);
  const int cached_tiles = (cached + kKeys<kSize> - 1) / kKeys<kSize>;
  const int fresh_tiles = blockIdx.y == gridDim.y - 1 ? min(first + kRows - 1, rows - 1) / group / kKeys<kSize> + 1 : 0;
  if (thread >= kComputers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (cached) supply(Cached<T, kSize>(p, t, kv_head, begin, cached), keys, values, 0, cached_tiles);
    supply(Fresh<T, kSize>{p, t.key + kv_head * p.key.inner, t.value + kv_head * p.value.inner}, keys, values,
           cached_tiles, fresh_tiles);
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");

  const uint32_t warpgroup = __shfl_sync(~0u, thread / kWarpgroup, 0);
  const uint32_t mine = first + thread / 32 * 16 + thread % 32 / 4;
  Attention<T, kSize> attention = {shared + warpgroup * 64 * kRowBytes, keys, values, p.scale * 1.44269504f};
  if (cached) attention.template pass<Cached<T, kSize>>(0, cached_tiles, {cached, cached}, cached);
  if (fresh_tiles) {
    attention.template pass<Fresh<T, kSize>>(cached_tiles, fresh_tiles,
                                             {int(mine / group + 1), int((mine + 8) / group + 1)}, first / group + 1);
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = over_row(attention.total[h], Sum()), per_total = 1 / total;
    if (mine + 8 * h >= rows) continue;
    const int64_t slot = blockIdx.y * p.tokens * p.heads + start_of(mine + 8 * h, {p.heads, 1});
    if (gridDim.y > 1 && thread % 4 == 0) t.weights[slot] = attention.largest[h] + log2f(total);
    float* mean = t.means + slot * p.cache.head_size + thread % 4 * 2;
    T* to = t.out + start_of(mine + 8 * h, p.out) + thread % 4 * 2;
#pragma unroll
    for (int d = 0; d < kSize; d += 8) {
      const float* sums = attention.sums[d / 128] + d % 128 / 2 + 2 * h;
      const float2 pair = {sums[0] * per_total, sums[1] * per_total};
      if (d >= p.cache.head_size) continue;
      if (gridDim.y > 1)
        *reinterpret_cast<float2*>(mean + d) = pair;
      else
        *reinterpret_cast<uint32_t*>(to + d) = pair_of<T>(pair.x, pair.y);
    }
  }
#else
  assert(!"libhot_path_hopper.so runs only on compute capability 9.0");
#endif
}

// blockIdx is (token, head), and a thread takes four elements.
template <class T>
__global__ void merge_splits_kernel(PrefillPlan p, Tensors<T> t) {
  const int64_t rows = p.tokens * p.heads, row = blockIdx.x * p.heads + blockIdx.y, d = threadIdx.x * 4;
  float largest = -FLT_MAX, total = 0, sums[4] = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) largest = fmaxf(largest, t.weights[split * rows + row]);
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) {
    const float weight = exp2f(t.weights[split * rows + row] - largest);
    const Wide<float> mean = load<4>(t.means + (split * rows + row) * p.cache.head_size + d);
    total += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += weight * mean[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    narrow(t.out[blockIdx.x * p.out.outer + blockIdx.y * p.out.inner + d + i], sums[i] / total);
}

// A kernel of its own: an assertion is a call, and with one the compiler would wait after each matrix instruction.
__global__ void check_table_kernel(const int32_t* table, int64_t entries, int64_t blocks) {
  const int64_t entry = blockIdx.x * blockDim.x + threadIdx.x;
  assert((entry >= entries || (table[entry] >= 0 && table[entry] < blocks)) && "block_table leads outside the cache");
}

}  // namespace

Error hot_path_prefill_attention(const PrefillPlan* plan, void* out, const void* query, const void* key,
                                 const void* value, const void* key_cache, const void* value_cache,
                                 const int32_t* table, float* work, Executor stream) {
  const PrefillPlan& p = *plan;
  if (!aligned({out, query, key, value, key_cache, value_cache, work})) return "a tensor is not aligned to 16 bytes";
  return with_narrow_dtype(p, [&](auto type) -> Error {
    using T = decltype(type);
    float* weights = work ? work + p.splits * p.tokens * p.heads * p.cache.head_size : nullptr;
    const Tensors<T> t = {
        (T*)out, (const T*)query, (const T*)key, (const T*)value, (const T*)key_cache, (const T*)value_cache,
        table,   work,            weights};
    const int64_t group = p.heads / p.cache.heads, size = p.cache.head_size <= 128 ? 128 : 256;
    const int64_t entries = ceil_div(p.cached, p.cache.block_size);
    if (const Error error = launch(check_table_kernel, dim3(ceil_div(entries, kThreads)), kThreads, stream, table,
                                   entries, p.cache.blocks))
      return error;
    const Error error = launch_large(size == 128 ? prefill_kernel<T, 128> : prefill_kernel<T, 256>,
                                     dim3(ceil_div(p.tokens * group, kRows) * p.cache.heads, p.splits), kThreads,
                                     kRows * size * 2 + 4 * kTileBytes, stream, p, t, group);
    if (error || p.splits == 1) return error;
    return launch(merge_splits_kernel<T>, dim3(p.tokens, p.heads), p.cache.head_size / 4, stream, p, t);
  });
}
