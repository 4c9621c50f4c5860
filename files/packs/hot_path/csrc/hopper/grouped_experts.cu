// Routed experts for many tokens: the pairs are sorted by expert, so that an expert's weights are read once for all its
// tokens. Nothing comes back to the host, so a CUDA graph can capture it.
#include <algorithm>

#include "warpgroup.cuh"

using namespace hot_path;

namespace {

constexpr int kThreads = 3 * kWarpgroup, kTokens = 192, kWeightRows = 256, kStages = 4;
constexpr int kStageBytes = (kTokens + kWeightRows) * kRowBytes;
constexpr int kMostExperts = 1024;

// Up to kTokens pairs of one expert: those at [first, first + count) in the sorted order.
struct Group {
  int32_t expert, first, count;
};

struct Sorted {
  int32_t *order, *group_count;
  Group* groups;
};

// Every block counts all pairs, which spares the blocks from meeting, and then places its own share of them.
__global__ void __launch_bounds__(kMostExperts) sort_kernel(int pairs, int experts, const int32_t* ids, Sorted sorted) {
  __shared__ int counts[kMostExperts], earlier[kMostExperts];
  __shared__ int2 warps[32];
  const int thread = threadIdx.x, share = (pairs + gridDim.x - 1) / gridDim.x;
  const int begin = min(pairs, blockIdx.x * share), end = min(pairs, begin + share);
  counts[thread] = earlier[thread] = 0;
  __syncthreads();
  bool valid = true;
#pragma unroll 8
  for (int pair = thread; pair < pairs; pair += kMostExperts) {
    const uint32_t expert = __ldg(ids + pair);
    valid &= expert < experts;
    atomicAdd((pair < begin ? earlier : counts) + expert % kMostExperts, 1);
  }
  assert(valid && "ids names an expert that does not exist");
  __syncthreads();

  // Each thread takes an expert. `upto` becomes the pairs and the groups of all experts up to it.
  const int count = counts[thread] + earlier[thread], groups = (count + kTokens - 1) / kTokens;
  int2 upto = {count, groups};
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 other = {__shfl_up_sync(~0u, upto.x, distance), __shfl_up_sync(~0u, upto.y, distance)};
    if (thread % 32 >= distance) upto.x += other.x, upto.y += other.y;
  }
  if (thread % 32 == 31) warps[thread / 32] = upto;
  __syncthreads();
  for (int warp = 0; warp < thread / 32; ++warp) upto.x += warps[warp].x, upto.y += warps[warp].y;
  earlier[thread] += upto.x - count;
  if (blockIdx.x == 0) {
    for (int i = 0; i < groups; ++i)
      sorted.groups[upto.y - groups + i] = {thread, upto.x - count + i * kTokens, min(kTokens, count - i * kTokens)};
    if (thread == kMostExperts - 1) *sorted.group_count = upto.y;
  }
  __syncthreads();
  for (int pair = begin + thread; pair < end; pair += kMostExperts)
    sorted.order[atomicAdd(earlier + uint32_t(ids[pair]) % kMostExperts, 1)] = pair;
}

// One of the two products. The first is gated: it gathers rows of x, and writes rows in the sorted order. The second
// reads those, and writes a row for each pair.
template <class T>
struct Product {
  T* out;
  const T *in, *weights;
  int64_t in_stride;
  int columns, depth;
  Divisor k, tiles;  // a group's columns come in this many tiles
};

// A block stays for the whole product, and takes every gridDim-th tile. Its copies run kStages - 1 steps ahead of its
// arithmetic, also from one tile into the next. Each warpgroup has 64 of the tokens, and all weight rows.
template <class T, bool kGated>
__global__ void __launch_bounds__(kThreads, 1) product_kernel(Product<T> p, Sorted sorted) {
#if HOT_PATH_WARPGROUPS
  constexpr int kColumns = kGated ? kWeightRows / 2 : kWeightRows;
  const uint32_t shared = shared_memory(), tiles = *sorted.group_count * p.tiles.value;
  const int thread = threadIdx.x, piece = thread % 8, first_token = thread / kWarpgroup * 64;
  const int token = first_token + thread % kWarpgroup / 8;
  // Weight rows are permuted within each 32, so that a thread's results are 8 neighbouring columns.
  const int row = thread / 8, permuted = row % 8 / 2 * 8 + row / 8 * 2 + row % 2;

  uint32_t next_tile = blockIdx.x, next_stage = 0;
  int next_depth = 0, next_column = 0, sources[4] = {};
  const T* weights = nullptr;
  const auto copy_next = [&] {
    if (next_tile < tiles) {
      if (next_depth == 0) {
        const Group group = sorted.groups[next_tile / p.tiles];
        next_column = next_tile % p.tiles * kColumns + permuted;
        weights = p.weights + (int64_t(group.expert) * (kGated ? 2 : 1) * p.columns + next_column) * p.depth;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = group.first + token + 16 * i;
          sources[i] = token + 16 * i >= group.count ? -1 : kGated ? int(sorted.order[at] / p.k) : at;
        }
      }
      const uint32_t stage = shared + next_stage * kStageBytes;
      const int d = next_depth + piece * 8, bytes = d < p.depth ? 16 : 0;
      if (row < 32) {
#pragma unroll
        for (int i = 0; i < kWeightRows; i += 32) {
          copy_piece(stage + place(row, piece, 0) + i * kRowBytes,
                     weights + (i / kColumns * p.columns + i % kColumns) * p.depth + d,
                     next_column + i % kColumns < p.columns ? bytes : 0);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (sources[i] >= 0)
          copy_piece(stage + place(kWeightRows + token + 16 * i, piece, 0), p.in + sources[i] * p.in_stride + d, bytes);
      }
      next_depth += kPanel, next_stage = (next_stage + 1) % kStages;
      if (next_depth >= p.depth) next_depth = 0, next_tile += gridDim.x;
    }
    commit_copies();
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) copy_next();

  uint32_t stage = 0;
  float sums[2][64];
#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Group group = sorted.groups[tile / p.tiles];
    const bool busy = __shfl_sync(~0u, first_token < group.count, 0);
#pragma unroll 1
    for (int depth = 0; depth < p.depth; depth += kPanel, stage = (stage + 1) % kStages) {
      await_copies<kStages - 2>();
      copy_next();
      if (!busy) continue;
      const uint64_t b = operand(shared + stage * kStageBytes),
                     a = advanced(b, (kWeightRows + first_token) * kRowBytes);
      begin_products();
#pragma unroll
      for (int d = 0; d < kPanel; d += 16) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          multiply<T>(sums[half], advanced(a, 2 * d), advanced(b, half * 128 * kRowBytes + 2 * d), depth + d > 0);
      }
      commit_products();
      await_products<0>();
      pin(sums[0]), pin(sums[1]);
    }

    const int column = tile % p.tiles * kColumns + thread % 4 * 8;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int mine = thread / 32 * 16 + thread % 32 / 4 + 8 * h;
      if (mine >= group.count) continue;
      T* to = p.out + int64_t(kGated ? group.first + mine : sorted.order[group.first + mine]) * p.columns + column;
      const auto result = [&](int i) {
        return kGated ? silu(sums[0][i % 64]) * sums[1][i % 64] : sums[i / 64][i % 64];
      };
#pragma unroll
      for (int c = 0; c < kColumns; c += 32) {
        Wide<T> eight;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          eight.words[j] = pair_of<T>(result(c / 2 + 4 * j + 2 * h), result(c / 2 + 4 * j + 2 * h + 1));
        if (column + c < p.columns) store(to + c, eight);
      }
    }
  }
#else
  assert(!"libhot_path_hopper.so runs only on compute capability 9.0");
#endif
}

}  // namespace

Error hot_path_grouped_experts(const ExpertsPlan* plan, void* results, void* inner, int32_t* work, const void* x,
                               const void* gate_up, const void* down, const int32_t* ids, Executor stream) {
  const ExpertsPlan& p = *plan;
  if (!aligned({results, inner, x, gate_up, down})) return "a tensor is not aligned to 16 bytes";
  return with_narrow_dtype(p, [&](auto type) -> Error {
    using T = decltype(type);
    const int pairs = p.tokens * p.k, hidden = p.hidden, size = p.size;
    const Sorted sorted = {work, work + pairs, reinterpret_cast<Group*>(work + pairs + 1)};
    const Product<T> first = {
        (T*)inner, (const T*)x, (const T*)gate_up, p.x_stride, size, hidden, p.k, ceil_div(size, kWeightRows / 2)};
    const Product<T> second = {
        (T*)results, (const T*)inner, (const T*)down, size, hidden, size, p.k, ceil_div(hidden, kWeightRows)};
    int blocks = 0;
    if (const Error error = describe(cudaDeviceGetAttribute(&blocks, cudaDevAttrMultiProcessorCount, p.device)))
      return error;
    const dim3 sorters(std::min<int64_t>(ceil_div(pairs, kMostExperts), blocks));
    if (const Error error = launch(sort_kernel, sorters, kMostExperts, stream, pairs, p.experts, ids, sorted))
      return error;
    if (const Error error =
            launch_large(product_kernel<T, true>, blocks, kThreads, kStages * kStageBytes, stream, first, sorted))
      return error;
    return launch_large(product_kernel<T, false>, blocks, kThreads, kStages * kStageBytes, stream, second, sorted);
  });
}
