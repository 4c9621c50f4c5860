// Attention for 16-bit types on NVIDIA's tensor cores, from Ampere on.
//
// Both products have the cache on the left and eight query heads on the right: keys [tokens, dims] times the query, and
// values [dims, tokens] times the weights. Each cache keeps eight elements of the summed dimension together, and the
// order of a sum is free, so a 16-byte load is a matrix fragment as it is: the cache never passes through shared
// memory.
#include "attention.cuh"

#if HOT_PATH_NVIDIA

namespace hot_path {
namespace {

constexpr int kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp, kTile = 8;
constexpr int kRows = 64, kDepth = 32;  // what a warp multiplies at once: kRows of the cache, kDepth elements of each
constexpr int kOwned = kRows / 8;       // a lane holds the rows lane / 4 + 8 * i, and the elements from lane % 4 * 8 on
static_assert(kWarps * kRows == kPartition && kThreads == kMaxHeadSize, "the mapping of threads depends on these");

template <class T>
struct Shared {
  // The padding puts two heads' fragments in different banks.
  alignas(16) T query[kTile][kMaxHeadSize + 32];
  alignas(16) T weights[kTile][kPartition + 32];
  float sums[kTile][kWarps * kRows + 4];
  float tops[kTile][kWarps], totals[kTile][kWarps], largest[kTile];
  BlockOffsets offsets;
};

// sums[i][j] is for the lane's row i and the head lane % 4 * 2 + j. In `right` a lane holds the head lane / 4.
template <class T>
HOT_PATH_INLINE void multiply(float (&sums)[kOwned][2], const Wide<T>* left, const Wide<T>& right) {
#if HOT_PATH_SM >= 800
#define HOT_PATH_MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"   \
      : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i + 1][0]), "+f"(sums[i + 1][1])                              \
      : "r"(left[i].words[w]), "r"(left[i + 1].words[w]), "r"(left[i].words[w + 1]), "r"(left[i + 1].words[w + 1]), \
        "r"(right.words[w]), "r"(right.words[w + 1]))
#pragma unroll
  for (int w = 0; w < 4; w += 2) {
#pragma unroll
    for (int i = 0; i < kOwned; i += 2) {
      if constexpr (std::is_same<T, __half>::value)
        HOT_PATH_MMA("f16.f16");
      else
        HOT_PATH_MMA("bf16.bf16");
    }
  }
#undef HOT_PATH_MMA
#endif
}

// Combines a value over the lanes that hold the same heads.
template <class Op>
HOT_PATH_INLINE float over_rows(float value, Op op) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) value = op(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <class Op>
HOT_PATH_INLINE float over_warps(const float (&values)[kWarps], Op op) {
  float value = values[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = op(value, values[warp]);
  return value;
}

// With kOnePartition there is no outer loop, and the compiler has registers enough for everything.
template <class T, bool kOnePartition>
__global__ void __launch_bounds__(kThreads, 2) attend_kernel(AttentionPlan p, Tensors<T> t, Tiling tiling) {
  __shared__ Shared<T> shared;
  let_next_kernel_start();
  Share<T> share(p, t, tiling);
  const int thread = threadIdx.x, warp = thread / kWarp, row = thread % kWarp / 4, quarter = thread % 4;
  const int head_size = p.cache.head_size, shift = share.block_shift, within = (1 << shift) - 1;
  T query[kTile] = {};
  if (thread < head_size) {
#pragma unroll
    for (int h = 0; h < kTile; ++h) query[h] = share.query(h)[thread];
  }
#pragma unroll
  for (int h = 0; h < kTile; ++h) shared.query[h][thread] = query[h];

  // For values, warps form slices. Each has a warp for every kRows rows, and takes every slices-th kDepth tokens.
  const int bands = (head_size + kRows - 1) / kRows, slices = kWarps / bands, band = warp % bands, slice = warp / bands;
  float largest[2] = {-INFINITY, -INFINITY}, total[2] = {}, sums[kOwned][2] = {};

  for (int first = share.begin; first < share.end; first += kPartition) {
    const int tokens = min(kPartition, share.end - first);
    share.locate(first, shared.offsets);
    __syncthreads();
    share.prefetch_if_small(shared.offsets);

    // Past the head size, loads repeat the last elements. The query is zero there, and such rows are never written.
    const auto fetch_keys = [&](int step, Wide<T>* to) {
      const T* from = t.keys + (min(step * kDepth + quarter * 8, head_size - 8) << shift);
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const int token = warp * kRows + row + 8 * i;
        to[i] = load_once(from + shared.offsets.keys[token >> shift] + (token & within) * 8);
      }
    };
    const int key_steps = warp * kRows < tokens ? (head_size + kDepth - 1) / kDepth : 0;
    float logits[kOwned][2] = {};
    Pipeline<T, kOwned> pipeline;
    pipeline.start(key_steps, fetch_keys);
    pipeline.finish(key_steps, fetch_keys, [&](int step, const Wide<T>* k) {
      multiply<T>(logits, k, load<8>(&shared.query[row][step * kDepth + quarter * 8]));
    });

    // The first values travel while the softmax is computed.
    const auto value_token = [&](int step) { return (slice + step * slices) * kDepth + quarter * 8; };
    const auto fetch_values = [&](int step, Wide<T>* to) {
      const int token = value_token(step);
      const T* from = t.values + shared.offsets.values[token >> shift] + (token & within);
#pragma unroll
      for (int i = 0; i < kOwned; ++i)
        to[i] = load_once(from + (min(band * kRows + row + 8 * i, head_size - 1) << shift));
    };
    const int value_steps = slice < slices ? ((tokens + kDepth - 1) / kDepth - slice + slices - 1) / slices : 0;
    pipeline.start(value_steps, fetch_values);

#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float slope = share.slope(quarter * 2 + j);
      float top = largest[j];
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const int token = warp * kRows + row + 8 * i;
        const float logit = logits[i][j] * p.scale + slope * (first + token - share.length + 1);
        top = fmaxf(top, logits[i][j] = token < tokens ? logit : -INFINITY);
      }
      top = over_rows(top, Max());
      if (row == 0) shared.tops[quarter * 2 + j][warp] = top;
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float top = over_warps(shared.tops[quarter * 2 + j], Max()), decay = __expf(largest[j] - top);
      largest[j] = top;
      total[j] *= decay;
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        T weight;
        narrow(weight, __expf(logits[i][j] - top));
        shared.weights[quarter * 2 + j][warp * kRows + row + 8 * i] = weight;
        total[j] += widen(weight);
        sums[i][j] *= decay;
      }
    }
    __syncthreads();

    pipeline.finish(value_steps, fetch_values, [&](int step, Wide<T>* v) {
      // Slots past the end may hold NaN, so a weight of zero is not enough to leave them out.
      const int token = value_token(step), live = tokens - token;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const uint32_t mask = live > 2 * w + 1 ? ~0u : live > 2 * w ? 0xffffu : 0;
#pragma unroll
        for (int i = 0; i < kOwned; ++i) v[i].words[w] &= mask;
      }
      multiply<T>(sums, v, load<8>(&shared.weights[row][token]));
    });
    if (kOnePartition) break;
    __syncthreads();
  }
  if (!share.finish()) return;

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const float sum = over_rows(total[j], Sum());
    if (row == 0) shared.totals[quarter * 2 + j][warp] = sum;
    if (thread < 4) shared.largest[quarter * 2 + j] = largest[j];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) shared.sums[quarter * 2 + j][warp * kRows + row + 8 * i] = sums[i][j];
  }
  __syncthreads();
  if (thread >= head_size) return;
#pragma unroll 1
  for (int h = 0; h < share.heads.count; ++h) {
    float sum = 0;
#pragma unroll 2
    for (int s = 0; s < slices; ++s) sum += shared.sums[h][s * bands * kRows + thread];
    share.write(h, thread, sum, over_warps(shared.totals[h], Sum()), shared.largest[h]);
  }
}

}  // namespace

template <class T>
Error attend_on_tensor_cores(const AttentionPlan& p, const Tensors<T>& t, Executor stream) {
  const Tiling tiling(p, kTile);
  const auto kernel = p.partitions ? attend_kernel<T, true> : attend_kernel<T, false>;
  return launch(kernel, tiling.grid(p), kThreads, stream, p, t, tiling);
}

template Error attend_on_tensor_cores(const AttentionPlan&, const Tensors<__half>&, Executor);
template Error attend_on_tensor_cores(const AttentionPlan&, const Tensors<Bfloat16>&, Executor);

}  // namespace hot_path

#endif
