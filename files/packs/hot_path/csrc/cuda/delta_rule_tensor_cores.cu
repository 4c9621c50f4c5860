// The walk of delta_rule_chunks.cu on NVIDIA's tensor cores. Their type TF32 has float32's range, and
// holds a 16-bit input exactly. A float32 is multiplied in two parts, which keeps nearly all of its digits.
//
// A warp takes 16 columns and half of the rows of one head's state through a sequence. It holds them transposed, as
// the float32 results of products, so that they can be the left side of the next ones.
#include "delta_rule.cuh"

#if HOT_PATH_NVIDIA

namespace hot_path {
namespace {

constexpr int kThreads = 2 * kWalkColumns / 16 * 32;

#if HOT_PATH_SM >= 800

constexpr int kStages = 3, kTiles = kMaxKeySize / 2 / 8;

// A thread's part of [16, 8]: element 2 * r + e is in the row lane / 4 + 8 * r and the column 2 * (lane % 4) + e.
using Tile = float[4];

// One chunk's inputs. The gaps spread rows over the banks.
template <class T>
struct alignas(16) Stage {
  T queries[kChunk][kMaxKeySize + 8], keys[kChunk][kMaxKeySize + 8], values[kChunk][kWalkColumns + 8];
  Terms terms;
};

HOT_PATH_INLINE void copy_piece(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Reads [16 tokens, 16 elements] as four blocks of [8, 8], the tokens' halves first. Of block i, a thread gets the
// elements 2 * i and 2 * i + 1: two of the token lane / 4, or with kTransposed the element lane / 4 of two tokens.
template <bool kTransposed, class T, int kWidth>
HOT_PATH_INLINE Wide<T> read_blocks(const T (&rows)[kChunk][kWidth], int first) {
  const uint32_t from = __cvta_generic_to_shared(&rows[threadIdx.x % 16][first + threadIdx.x % 32 / 16 * 8]);
  Wide<T> v;
#define HOT_PATH_BLOCKS(form)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3]) \
               : "r"(from)                                                             \
               : "memory")
  if constexpr (kTransposed)
    HOT_PATH_BLOCKS(".trans");
  else
    HOT_PATH_BLOCKS("");
  return v;
}

// Tensor cores ignore a float's last 13 bits. This is what they lose.
HOT_PATH_INLINE float rest_of(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000u); }

// sums += a b^T, where b is [8, 8], and the thread has the columns of its row lane / 4 that it has of a tile.
HOT_PATH_INLINE void multiply(Tile& sums, const Tile& a, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(to_bits(a[0])), "r"(to_bits(a[2])), "r"(to_bits(a[1])), "r"(to_bits(a[3])), "r"(to_bits(b0)),
        "r"(to_bits(b1)));
}

// The left side of products, in two parts.
struct Left {
  Tile most, rest;

  HOT_PATH_INLINE Left(const Tile& a)
      : most{a[0], a[1], a[2], a[3]}, rest{rest_of(a[0]), rest_of(a[1]), rest_of(a[2]), rest_of(a[3])} {}

  template <class T>
  HOT_PATH_INLINE void times(Tile& sums, const Wide<T>& blocks, int block) const {
    multiply(sums, rest, blocks[2 * block], blocks[2 * block + 1]);
    multiply(sums, most, blocks[2 * block], blocks[2 * block + 1]);
  }

  HOT_PATH_INLINE void times(Tile& sums, const float* pair) const {
    multiply(sums, rest, pair[0], pair[1]);
    multiply(sums, most, rest_of(pair[0]), rest_of(pair[1]));
    multiply(sums, most, pair[0], pair[1]);
  }
};

#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1) walk_kernel(DeltaPlan p, DeltaTensors<T> t) {
#if HOT_PATH_SM >= 800
  __shared__ Stage<T> stages[kStages];
  __shared__ float4 halves[4][kThreads];
  const int thread = threadIdx.x, row = thread % 32 / 4, pair = thread % 4 * 2, head = blockIdx.y;
  const int value_size = p.value_size, first = thread / 64 * 16, column = blockIdx.z * kWalkColumns + first + row;
  const int first_row = thread / 32 % 2 * kTiles * 8;
  const Span span = t.spans[blockIdx.x];
  const Columns columns(p, head);
  const auto cell = [&](int slot, int tile, int i) {
    const int d = first_row + tile * 8 + pair + i % 2;
    return t.state + slot * p.state_stride + (head * kMaxKeySize + d) * value_size + column + i / 2 * 8;
  };
  const auto fetch = [&](int chunk) {
    if (chunk * kChunk < span.length) {
      Stage<T>& stage = stages[chunk % kStages];
      const int token = chunk * kChunk + thread / 8, piece = thread % 8 * 8;
      const T* mixed = t.mixed + (int64_t(span.start) + min(token, span.length - 1)) * p.channels + piece;
#pragma unroll
      for (int d = 0; d < kMaxKeySize; d += 64) {
        copy_piece(&stage.queries[thread / 8][piece + d], mixed + columns.query + d, token < span.length);
        copy_piece(&stage.keys[thread / 8][piece + d], mixed + columns.key + d, token < span.length);
      }
      if (piece < kWalkColumns) {
        copy_piece(&stage.values[thread / 8][piece], mixed + columns.value + blockIdx.z * kWalkColumns,
                   token < span.length);
      }
      const Quad* terms = reinterpret_cast<const Quad*>(terms_of(p, t, span.first_chunk + chunk, head));
#pragma unroll
      for (int i = thread; i <= offsetof(Terms, decay) / sizeof(Quad); i += kThreads)
        copy_piece(reinterpret_cast<Quad*>(&stage.terms) + i, terms + i, true);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);

  Tile state[kTiles];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) state[i / 4][i % 4] = span.source >= 0 ? *cell(span.source, i / 4, i % 4) : 0;

#pragma unroll 1
  for (int chunk = 0; chunk * kChunk < span.length; ++chunk) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    fetch(chunk + kStages - 1);
    const Stage<T>& stage = stages[chunk % kStages];
    const Terms& terms = stage.terms;

    Tile products[2][4] = {};  // k S and q S for each half of the tokens; two sums each, to wait less
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const Wide<T> keys = read_blocks<false>(stage.keys, first_row + tile * 8);
      const Wide<T> queries = read_blocks<false>(stage.queries, first_row + tile * 8);
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const Left left(state[tile + block / 2]);
        left.times(products[block / 2][block % 2], keys, block);
        left.times(products[block / 2][2 + block % 2], queries, block);
      }
    }
    Tile(&sums)[4] = products[0];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] += products[1][j][i];
      halves[j][thread] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 other = halves[j][thread ^ 32];
      sums[j][0] += other.x, sums[j][1] += other.y, sums[j][2] += other.z, sums[j][3] += other.w;
    }

    Tile *surprises = sums, *results = sums + 2, changes[2] = {};
    const Wide<T> values = read_blocks<true>(stage.values, first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, token = half * 8 + pair + i % 2;
      float& surprise = surprises[half][i % 4];
      surprise = values[i / 2 % 2 * 4 + half * 2 + i % 2] - terms.from_key[token] * surprise;
      results[half][i % 4] *= terms.from_query[token];
    }
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Left left(surprises[block / 2]);
      left.times(changes[block % 2], &terms.to_state[block % 2 * 8 + row][block / 2 * 8 + pair]);
      left.times(results[block % 2], &terms.to_result[block % 2 * 8 + row][block / 2 * 8 + pair]);
    }

    const Left lefts[2] = {changes[0], changes[1]};
    const float decay = terms.decay;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const Wide<T> keys = read_blocks<true>(stage.keys, first_row + tile * 8);
#pragma unroll
      for (int block = 0; block < 4; block += 2) {
        Tile added = {};  // apart from the state, since tensor cores do not round their sums
        lefts[0].times(added, keys, block);
        lefts[1].times(added, keys, block + 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) state[tile + block / 2][i] = state[tile + block / 2][i] * decay + added[i];
      }
    }
    float* to = results_of(p, t, span.first_chunk + chunk, head) + column;
    to += ((first_row ? 8 : 0) + pair) * value_size;  // both warps have all results, and each writes half
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i % 2 * value_size + i / 2 * 8] = first_row ? results[1][i] : results[0][i];
  }
  if (span.target < 0) return;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) *cell(span.target, i / 4, i % 4) = state[i / 4][i % 4];
#endif
}

}  // namespace

template <class T>
Error walk_on_tensor_cores(const DeltaPlan& p, const DeltaTensors<T>& t, Executor stream) {
  return launch(walk_kernel<T>, dim3(p.sequences, p.heads, p.value_size / kWalkColumns), kThreads, stream, p, t);
}

template Error walk_on_tensor_cores(const DeltaPlan&, const DeltaTensors<__half>&, Executor);
template Error walk_on_tensor_cores(const DeltaPlan&, const DeltaTensors<Bfloat16>&, Executor);

}  // namespace hot_path

#endif
