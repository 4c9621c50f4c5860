// What the CUDA kernels share: conversions, vector access, reductions and launching.
//
// The portable path keeps to CUDA 10.2 and has no notion of a warp: threads meet only in shared memory, at
// __syncthreads. CoreX, whose warps have 64 lanes, takes it, and -DHOT_PATH_PORTABLE selects it under nvcc.
#pragma once

#undef NDEBUG  // a bad index must stop the kernel, as it does in PyTorch's own
#include <assert.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <float.h>
#include <math.h>

#include <initializer_list>
#include <type_traits>

#include "../abi.h"

#if defined(__NVCC__) && !defined(HOT_PATH_PORTABLE)
#define HOT_PATH_NVIDIA 1
#else
#define HOT_PATH_NVIDIA 0
#endif

#if HOT_PATH_NVIDIA && defined(__CUDA_ARCH__)
#define HOT_PATH_SM __CUDA_ARCH__
#else
#define HOT_PATH_SM 0
#endif

#define HOT_PATH_INLINE __device__ __forceinline__

namespace hot_path {

// The oldest NVIDIA architecture that this binary is built for, or 0. Host code may rely on that one's features.
#if HOT_PATH_NVIDIA && defined(__CUDA_ARCH_LIST__)
constexpr int kOldestSm = *std::initializer_list<int>{__CUDA_ARCH_LIST__}.begin();
#else
constexpr int kOldestSm = 0;
#endif

struct Bfloat16 {  // CUDA has its own only from version 11
  uint16_t bits;
};

HOT_PATH_INLINE float widen(float x) { return x; }
HOT_PATH_INLINE float widen(__half x) { return __half2float(x); }
HOT_PATH_INLINE float widen(Bfloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }

HOT_PATH_INLINE void narrow(float& to, float x) { to = x; }
HOT_PATH_INLINE void narrow(__half& to, float x) { to = __float2half_rn(x); }
HOT_PATH_INLINE void narrow(Bfloat16& to, float x) {
#if HOT_PATH_SM >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const uint32_t bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Conversions between an element and the low bits of a word.
HOT_PATH_INLINE void from_bits(float& to, uint32_t bits) { to = __uint_as_float(bits); }
HOT_PATH_INLINE void from_bits(__half& to, uint32_t bits) { to = __ushort_as_half(uint16_t(bits)); }
HOT_PATH_INLINE void from_bits(Bfloat16& to, uint32_t bits) { to.bits = uint16_t(bits); }
HOT_PATH_INLINE uint32_t to_bits(float x) { return __float_as_uint(x); }
HOT_PATH_INLINE uint32_t to_bits(__half x) { return __half_as_ushort(x); }
HOT_PATH_INLINE uint32_t to_bits(Bfloat16 x) { return x.bits; }

// N elements that move as one access: 16 bytes' worth, or one. They stay packed in words, since as separate 16-bit
// values they would take twice the registers.
template <class T, int N>
struct Vector {
  static constexpr int kPerWord = N == 1 ? 1 : 4 / sizeof(T);
  uint32_t words[N / kPerWord];

  HOT_PATH_INLINE T element(int i) const {
    T x;
    from_bits(x, words[i / kPerWord] >> i % kPerWord * 16);
    return x;
  }

  HOT_PATH_INLINE float operator[](int i) const {
    if (std::is_same<T, Bfloat16>::value && i % kPerWord) return __uint_as_float(words[i / kPerWord] & 0xffff0000u);
    return widen(element(i));
  }

  HOT_PATH_INLINE void set(int i, float value) {
    T x;
    narrow(x, value);
    uint32_t& word = words[i / kPerWord];
    word = kPerWord == 1  ? to_bits(x)
           : i % kPerWord ? (word & 0xffff) | to_bits(x) << 16
                          : (word & 0xffff0000u) | to_bits(x);
  }
};

template <class T>
using Wide = Vector<T, 16 / sizeof(T)>;

template <int N, class T>
HOT_PATH_INLINE Vector<T, N> load(const T* from) {
  if constexpr (N == 1) {
    return {{to_bits(*from)}};
  } else {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
}

// For data that the kernel reads once and never writes.
template <class T>
HOT_PATH_INLINE Wide<T> load_once(const T* from) {
#if HOT_PATH_SM >= 800
  Wide<T> v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(from));
  return v;
#else
  return load<16 / sizeof(T)>(from);
#endif
}

template <int N, class T>
HOT_PATH_INLINE Vector<T, N> stream_in(const T* from) {
  if constexpr (N == 1)
    return load<1>(from);
  else
    return load_once(from);
}

template <int N, class T>
HOT_PATH_INLINE void store(T* to, const Vector<T, N>& v) {
  if constexpr (N == 1)
    *to = v.element(0);
  else
    *reinterpret_cast<uint4*>(to) = uint4{v.words[0], v.words[1], v.words[2], v.words[3]};
}

HOT_PATH_INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
HOT_PATH_INLINE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

struct Sum {
  template <class T>
  HOT_PATH_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  HOT_PATH_INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
  HOT_PATH_INLINE uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

// A team is 32 consecutive threads, whatever a warp is. Blocks are whole teams, of at most kMaxThreads threads.
constexpr int kTeam = 32, kMaxThreads = 512;

// Combines a value over each team, and gives all members the result. Every thread of the block must call it.
template <class T, class Op>
HOT_PATH_INLINE T team_reduce(T value, Op op) {
#if HOT_PATH_NVIDIA
#pragma unroll
  for (int distance = kTeam / 2; distance > 0; distance /= 2) value = op(value, __shfl_xor_sync(~0u, value, distance));
#else
  __shared__ T members[kMaxThreads];
  members[threadIdx.x] = value;
  __syncthreads();
  const T* team = members + threadIdx.x / kTeam * kTeam;
  value = team[0];
#pragma unroll 8
  for (int i = 1; i < kTeam; ++i) value = op(value, team[i]);
  __syncthreads();
#endif
  return value;
}

#if HOT_PATH_SM >= 800
HOT_PATH_INLINE uint32_t team_reduce(uint32_t value, Max) { return __reduce_max_sync(~0u, value); }
#endif

// Combines each of N values over the block, and gives all threads the results. A barrier must lie between two calls
// with the same N and Op.
template <int N, class Op>
HOT_PATH_INLINE void block_reduce(float (&values)[N], float identity, Op op) {
  __shared__ float teams[N][kMaxThreads / kTeam];
  const unsigned member = threadIdx.x % kTeam;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float value = team_reduce(values[i], op);
    if (member == 0) teams[i][threadIdx.x / kTeam] = value;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = team_reduce(member < blockDim.x / kTeam ? teams[i][member] : identity, op);
}

// Divides numbers below 2^31 with one multiplication. For a single token, real divisions would be much of a kernel.
struct Divisor {
  uint32_t value, factor, shift;

  Divisor(int64_t divisor) : value(divisor > 0 ? divisor : 1), shift(31) {
    while ((uint64_t(1) << (shift - 31)) < value) ++shift;
    factor = ((uint64_t(1) << shift) + value - 1) / value;
  }
};

HOT_PATH_INLINE uint32_t operator/(uint32_t n, const Divisor& d) { return uint64_t(n) * d.factor >> d.shift; }
HOT_PATH_INLINE uint32_t operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value; }

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Enough whole teams for `work` threads, up to `most`.
inline unsigned threads_for(int64_t work, int64_t most) {
  return unsigned(work < most ? ceil_div(work, kTeam) * kTeam : most);
}

inline Error describe(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

// Runs body() with the tensors' GPU as the current one.
template <class Body>
Error on_device(int64_t device, Body body) {
  int current = 0;
  if (const Error error = describe(cudaGetDevice(&current))) return error;
  if (current == device) return body();
  if (const Error error = describe(cudaSetDevice(int(device)))) return error;
  const Error error = body(), restoring = describe(cudaSetDevice(current));
  return error ? error : restoring;
}

template <class Plan, class Body>
Error with_dtype(const Plan& plan, Body body) {
  return on_device(plan.device, [&]() -> Error {
    switch (plan.dtype) {
      case kFloat32: return body(float{});
      case kFloat16: return body(__half{});
      case kBfloat16: return body(Bfloat16{});
    }
    return "unknown dtype";
  });
}

inline bool aligned(std::initializer_list<const void*> pointers) {
  uintptr_t bits = 0;
  for (const void* pointer : pointers) bits |= uintptr_t(pointer);
  return bits % 16 == 0;
}

// Calls body(width), with 16 bytes' worth of elements where all pointers and counts allow it, and otherwise with 1.
template <class T, class Body>
Error with_width(std::initializer_list<const void*> pointers, std::initializer_list<int64_t> counts, Body body) {
  constexpr int kWide = 16 / sizeof(T);
  int64_t bits = 0;
  for (const int64_t count : counts) bits |= count;
  if (aligned(pointers) && bits % kWide == 0) return body(std::integral_constant<int, kWide>{});
  return body(std::integral_constant<int, 1>{});
}

// From Hopper on, a kernel launched with Start::kEarly is set up while the one before it runs, once that one allows it.
// It must wait before it reads that kernel's results. Elsewhere all three mean nothing.
enum class Start { kInOrder, kEarly };

HOT_PATH_INLINE void let_next_kernel_start() {
#if HOT_PATH_SM >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

HOT_PATH_INLINE void wait_for_previous_kernel() {
#if HOT_PATH_SM >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <Start kStart = Start::kInOrder, class... Parameters>
Error launch(void (*kernel)(Parameters...), dim3 grid, unsigned threads, Executor stream,
             std::decay_t<Parameters>... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return nullptr;
  void* addresses[] = {&arguments...};
#if HOT_PATH_NVIDIA && CUDART_VERSION >= 12000
  if (kStart == Start::kEarly && kOldestSm >= 900) {
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid, dim3(threads), 0, cudaStream_t(stream), &early, 1};
    return describe(cudaLaunchKernelExC(&config, (const void*)kernel, addresses));
  }
#endif
  return describe(cudaLaunchKernel((const void*)kernel, grid, dim3(threads), addresses, 0, cudaStream_t(stream)));
}

}  // namespace hot_path
