// Attention for 16-bit types on NVIDIA's tensor cores, from Ampere on.
//
// A sequence is dealt out to the warps of its blocks, kStep tokens at a time. Each warp keeps a softmax of its own and
// meets the others only at the end, so it always has loads on their way. Each cache keeps the summed dimension
// together, and the order of a sum is free, so a load is a matrix fragment as it is: the cache never passes through
// shared memory.
#include "attention.cuh"

#if HOT_PATH_NVIDIA

namespace hot_path {
namespace {

constexpr int kWarp = 32, kWarps = 4, kThreads = kWarps * kWarp, kTile = 8, kStep = 16;
constexpr int kDepth = 32;  // elements of a key that four lanes hold together

template <class T, int kSize>
struct Shared {
  alignas(16) T query[kTile][kSize + 32];  // the padding puts two heads in different banks
  float sums[kWarps][kTile][kSize + 4], totals[kWarps][kTile], tops[kWarps][kTile];
};

// sums[16, 8] += left[16, 16] times right[16, 8]. With row = lane / 4 and quarter = lane % 4, a lane holds four summed
// elements of the left's rows `row` and `row + 8`, the same four of the right's column `row`, and of those two rows of
// the sums the columns 2 * quarter and the next.
template <class T>
HOT_PATH_INLINE void multiply(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
#if HOT_PATH_SM >= 800
#define HOT_PATH_MMA(types)                                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y))
  if constexpr (std::is_same<T, __half>::value)
    HOT_PATH_MMA("f16.f16");
  else
    HOT_PATH_MMA("bf16.bf16");
#undef HOT_PATH_MMA
#endif
}

// Half of load_once.
template <class T>
HOT_PATH_INLINE uint2 load_four(const T* from) {
  uint2 v = {};
#if HOT_PATH_SM >= 800
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
#endif
  return v;
}

// Combines a value over the four lanes of a row.
template <class Op>
HOT_PATH_INLINE float over_quarters(float value, Op op) {
  value = op(value, __shfl_xor_sync(~0u, value, 1));
  return op(value, __shfl_xor_sync(~0u, value, 2));
}

// Keeps the first `live` of a word's two elements.
HOT_PATH_INLINE uint32_t mask(int live) { return live > 1 ? ~0u : live > 0 ? 0xffffu : 0; }

// kSize is the head size, rounded up. Past the real one nothing is loaded, and keys, values and the query are zero.
// With kUsual it is the real one, and blocks have vLLM's default size. Offsets are then constants, and the code is
// shorter: a small batch spends much of its time waiting for instructions.
template <class T, int kSize, bool kUsual>
__global__ void __launch_bounds__(kThreads, kSize > 128 ? 2 : 3)
    attend_kernel(AttentionPlan p, Tensors<T> t, Tiling tiling) {
  constexpr int kHalves = kUsual ? 1 : 2;  // of a step, that may lie in different blocks
  struct Blocks {
    uint32_t at[kHalves];
  };
  __shared__ Shared<T, kSize> shared;
  let_next_kernel_start();
  const Heads heads(tiling);
  const int thread = threadIdx.x, warp = thread / kWarp, row = thread % kWarp / 4, quarter = thread % 4;
  const int seq = blockIdx.y, size = kUsual ? kSize : p.cache.head_size, most = p.max_tokens;
  const int shift = kUsual ? 4 : __ffs(int(p.cache.block_size)) - 1, within = (1 << shift) - 1;

  // The first step does not depend on the length, so its blocks come in the same trip to memory.
  const auto look_up = [&](int first) {
    const int32_t* table = t.tables + seq * p.table_stride;
    Blocks blocks;
#pragma unroll
    for (int j = 0; j < kHalves; ++j) blocks.at[j] = first + 8 * j < most ? table[(first + 8 * j) >> shift] : 0;
    return blocks;
  };
  int first = (blockIdx.z * kWarps + warp) * kStep;
  const int length = t.lengths[seq];
  Blocks blocks = look_up(first);
  constexpr int kSharing = kThreads / kTile;  // threads that fetch one head's query
  const T* own_query = t.query + seq * p.query_stride + heads.head(thread / kSharing) * p.query_head_stride;
  T query[kSize / kSharing] = {};
#pragma unroll
  for (int i = 0; i < kSize / kSharing; ++i)
    if (kUsual || i * kSharing + thread % kSharing < size) query[i] = own_query[i * kSharing + thread % kSharing];
  const float slope = t.slopes ? t.slopes[heads.head(row)] : 0;
  const int used = partitions_in_use(length, partition_size(p, length, keeps_pace(p, t.lengths, length)));
  assert(length >= 0 && length <= most && "a sequence's length or block_tables leads outside the cache");
  if (blockIdx.z >= used) return;
  const int stride = used * kWarps * kStep;

  // A half step past the end reads block 0, and so does one that is reported below.
  bool valid = true;
  const auto check = [&](int first, Blocks& blocks) {
#pragma unroll
    for (int j = 0; j < kHalves; ++j) {
      const bool needed = first + 8 * j < length, known = blocks.at[j] < p.cache.blocks;
      valid &= known || !needed;
      if (!(known && needed)) blocks.at[j] = 0;
    }
  };
  // A lane has the keys of the tokens `row` and `row + 8`, and four tokens' values, from 4 * quarter on.
  Wide<T> keys[2][kSize / kDepth] = {};
  uint2 values[kSize / 8] = {};
  const int start = heads.kv_head * size << shift;
  const auto fetch_keys = [&](int first, const Blocks& blocks) {
#pragma unroll
    for (int i = 0; i < kSize / kDepth; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const T* from = t.keys + blocks.at[j % kHalves] * p.cache.key_block_stride +
                        (start + (quarter * 8 << shift) + ((first + 8 * j + row) & within) * 8);
        if (kUsual || i * kDepth + quarter * 8 < size) keys[j][i] = load_once(from + (i * kDepth << shift));
      }
    }
  };
  const auto fetch_values = [&](int first, const Blocks& blocks) {
    const T* from = t.values + (quarter < 2 ? blocks.at[0] : blocks.at[kHalves - 1]) * p.cache.value_block_stride +
                    (start + (row << shift) + ((first + 4 * quarter) & within));
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i, from += 8 << shift)
      if (i * 8 < size) values[i] = load_four(from);
  };
  check(first, blocks);
  if (first < length) fetch_keys(first, blocks), fetch_values(first, blocks);
  blocks = look_up(first + stride);
#pragma unroll
  for (int i = 0; i < kSize / kSharing; ++i)
    shared.query[thread / kSharing][i * kSharing + thread % kSharing] = query[i];
  __syncthreads();

  // The softmax is of the head `row`, and the sums are of the heads 2 * quarter and the next.
  float largest = -FLT_MAX, total = 0, sums[kSize / 16][4] = {};
#pragma unroll 1
  for (; first < length; first += stride) {
    float logits[2][4] = {};  // of the tokens 8 * j + 2 * quarter and the next
#pragma unroll
    for (int i = 0; i < kSize / kDepth; ++i) {
      const Wide<T> q = load<8>(&shared.query[row][i * kDepth + quarter * 8]);
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
#pragma unroll
        for (int j = 0; j < 2; ++j)
          multiply<T>(logits[j], {q.words[w], q.words[w + 1]}, {}, {keys[j][i].words[w], keys[j][i].words[w + 1]});
      }
    }
    const int next = first + stride, live = length - first;
    check(next, blocks);
    const Blocks later = look_up(next + stride);
    if (next < length) fetch_keys(next, blocks);

    float top = largest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = i / 2 * 8 + 2 * quarter + i % 2;
      float& logit = logits[i / 2][i % 2];
      logit = token < live ? logit * p.scale + slope * (token + 1 - live) : -INFINITY;
      top = fmaxf(top, logit);
    }
    top = over_quarters(top, Max());
    const float decay = __expf(largest - top);
    largest = top;
    total *= decay;
    Wide<T> rounded = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rounded.set(i, __expf(logits[i / 2][i % 2] - top));
      total += rounded[i];
    }
    // The weights move to the lanes that have their tokens' values.
    const auto weights_from = [&](int lane) {
      const uint32_t low = __shfl_sync(~0u, rounded.words[0], lane, 4);
      const uint32_t high = __shfl_sync(~0u, rounded.words[1], lane, 4);
      return quarter < 2 ? low : high;
    };
    const uint2 weights = {weights_from(quarter % 2 * 2), weights_from(quarter % 2 * 2 + 1)};
    const float decays[2] = {__shfl_sync(~0u, decay, 8 * quarter), __shfl_sync(~0u, decay, 8 * quarter + 4)};

    if (live < kStep) {  // slots past the end may hold NaN, so a weight of zero is not enough to leave them out
#pragma unroll
      for (uint2& value : values) value.x &= mask(live - 4 * quarter), value.y &= mask(live - 4 * quarter - 2);
    }
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] *= decays[j % 2];
      multiply<T>(sums[i], values[2 * i], values[2 * i + 1], weights);
    }
    if (next < length) fetch_values(next, blocks);
    blocks = later;
  }

  total = over_quarters(total, Sum());
  if (quarter == 0) shared.totals[warp][row] = total, shared.tops[warp][row] = largest;
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) shared.sums[warp][2 * quarter + j % 2][16 * i + j / 2 * 8 + row] = sums[i][j];
  }
  assert(valid && "a sequence's length or block_tables leads outside the cache");
  __syncthreads();
#pragma unroll 1
  for (int h = warp; h < heads.count; h += kWarps) {
    float top = -FLT_MAX, weight = 0, merged[kSize / kWarp] = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) top = fmaxf(top, shared.tops[w][h]);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float factor = __expf(shared.tops[w][h] - top);
      weight += factor * shared.totals[w][h];
#pragma unroll
      for (int i = 0; i < kSize / kWarp; ++i) merged[i] += factor * shared.sums[w][h][i * kWarp + thread % kWarp];
    }
    T* to = place_result(p, t, used == 1, heads.first + h, weight, top, thread % kWarp == 0) + thread % kWarp;
    const float inverse = weight == 0 ? 0 : __fdividef(1, weight);
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i)
      if (kUsual || i * kWarp + thread % kWarp < size) narrow(to[i * kWarp], merged[i] * inverse);
  }
}

template <class T, int kSize>
Error attend(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  const Tiling tiling(p, kTile);
  const bool usual = p.cache.head_size == kSize && p.cache.block_size == kStep;
  const auto kernel = usual ? attend_kernel<T, kSize, true> : attend_kernel<T, kSize, false>;
  return launch(kernel, tiling.grid(p), kThreads, stream, p, t, tiling);
}

}  // namespace

template <class T>
Error attend_on_tensor_cores(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  const int64_t size = p.cache.head_size;
  return (size <= 64 ? attend<T, 64> : size <= 128 ? attend<T, 128> : attend<T, kMaxHeadSize>)(p, t, stream);
}

template Error attend_on_tensor_cores(const AttentionPlan&, const Tensors<__half>&, Executor);
template Error attend_on_tensor_cores(const AttentionPlan&, const Tensors<Bfloat16>&, Executor);

}  // namespace hot_path

#endif
