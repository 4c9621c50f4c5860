// Hopper's matrix instructions, which a warpgroup of 128 threads issues together, and the copies that feed them.
//
// They exist only in the target sm_90a, which needs CUDA 12. That is why these kernels are a library of their own.
#pragma once

#include "../cuda/device.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HOT_PATH_WARPGROUPS 1
#else
#define HOT_PATH_WARPGROUPS 0  // the host's pass, and any other architecture that the node builds for
#endif

namespace hot_path {

constexpr int kWarpgroup = 128;

// In shared memory a matrix is cut into panels of 64 columns, so a row of a panel is 128 bytes: 8 pieces of 8 elements.
// The pieces of a row are permuted by its number. A panel starts at a multiple of kAlignment.
constexpr int kPanel = 64, kRowBytes = 128, kAlignment = 8 * kRowBytes;

#if HOT_PATH_WARPGROUPS

HOT_PATH_INLINE uint32_t place(uint32_t row, uint32_t piece, uint32_t rows) {
  return (piece / 8 * rows + row) * kRowBytes + (piece ^ row) % 8 * 16;
}

HOT_PATH_INLINE uint32_t shared_memory() {
  extern __shared__ char dynamic[];
  return (uint32_t(__cvta_generic_to_shared(dynamic)) + kAlignment - 1) / kAlignment * kAlignment;
}

// Copies a piece in the background: `bytes` of it, and zeros for the rest.
HOT_PATH_INLINE void copy_piece(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

HOT_PATH_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// A barrier, after which the matrix instructions see the whole block's copies, except the last kPending commits.
template <int kPending>
HOT_PATH_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;\nfence.proxy.async.shared::cta;" ::"n"(kPending) : "memory");
  __syncthreads();
}

// A barrier in shared memory, at which threads arrive without waiting. It opens for each `count` arrivals.
struct Signal {
  uint32_t address;

  HOT_PATH_INLINE void set_up(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }

  HOT_PATH_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  HOT_PATH_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Openings are numbered from 0. No thread may lag by two.
  HOT_PATH_INLINE void await(uint32_t opening) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address),
        "r"(opening % 2)
        : "memory");
  }
};

// Lets the matrix instructions see the copies that this thread knows to have ended.
HOT_PATH_INLINE void show_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand in shared memory. `panel_bytes` matters only for a transposed one.
HOT_PATH_INLINE uint64_t operand(uint32_t address, uint32_t panel_bytes = 16) {
  constexpr uint64_t kPermuted = uint64_t(1) << 62;
  return kPermuted | uint64_t(kAlignment / 16) << 32 | (panel_bytes / 16 << 16 | address / 16 % 0x4000);
}

// Two more forms of an operand, for data that has them in memory: a copy that scatters its pieces is much slower.
// In the first, a panel has 8 columns. In the second it has 16, and rows 4 to 7 of every 8 have their pieces swapped.
HOT_PATH_INLINE uint64_t operand_in_eights(uint32_t address, uint32_t panel_bytes) {
  return uint64_t(8) << 32 | (panel_bytes / 16 << 16 | address / 16 % 0x4000);
}

HOT_PATH_INLINE uint64_t operand_in_sixteens(uint32_t address) {
  return uint64_t(3) << 62 | uint64_t(16) << 32 | (1 << 16 | address / 16 % 0x4000);
}

// The same operand, `bytes` further on.
HOT_PATH_INLINE uint64_t advanced(uint64_t operand, uint32_t bytes) {
  return operand >> 32 << 32 | uint32_t(operand) + bytes / 16;
}

HOT_PATH_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HOT_PATH_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
HOT_PATH_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int N>
HOT_PATH_INLINE void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define HOT_PATH_8(i)                                                                                         \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define HOT_PATH_32(i) HOT_PATH_8(i), HOT_PATH_8(i + 8), HOT_PATH_8(i + 16), HOT_PATH_8(i + 24)
#define HOT_PATH_FIRST_32                                  \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HOT_PATH_FIRST_64                                             \
  HOT_PATH_FIRST_32                                                   \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HOT_PATH_WGMMA(shape, add, operands, ...)                                                \
  if constexpr (std::is_same<T, __half>::value)                                                  \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned." shape \
                 ".f32.f16.f16 " operands ";}"                                                   \
                 : __VA_ARGS__);                                                                 \
  else                                                                                           \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned." shape \
                 ".f32.bf16.bf16 " operands ";}"                                                 \
                 : __VA_ARGS__)

// d = a b^T, or with `add`, d += a b^T. a is [64, 16], and b is [64, 16] or [128, 16]. A thread's d[4 * j + 2 * h + e]
// is for the row 16 * warp + lane / 4 + 8 * h and the column 8 * j + 2 * (lane % 4) + e.
template <class T>
HOT_PATH_INLINE void multiply(float (&d)[32], uint64_t a, uint64_t b, bool add) {
  HOT_PATH_WGMMA("m64n64k16", "%34", "{" HOT_PATH_FIRST_32 "}, %32, %33, p, 1, 1, 0, 0", HOT_PATH_32(0) : "l"(a),
                 "l"(b), "r"(int(add)));
}

template <class T>
HOT_PATH_INLINE void multiply(float (&d)[64], uint64_t a, uint64_t b, bool add) {
  HOT_PATH_WGMMA("m64n128k16", "%66", "{" HOT_PATH_FIRST_64 "}, %64, %65, p, 1, 1, 0, 0", HOT_PATH_32(0),
                 HOT_PATH_32(32) : "l"(a), "l"(b), "r"(int(add)));
}

// The same with `a` in registers, as four pairs in the order of d. With kTransposed, b is [16, 128] and d += a b.
template <class T, bool kTransposed>
HOT_PATH_INLINE void multiply_add(float (&d)[64], const uint32_t* a, uint64_t b) {
  HOT_PATH_WGMMA("m64n128k16", "1", "{" HOT_PATH_FIRST_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1, %69", HOT_PATH_32(0),
                 HOT_PATH_32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposed)));
}

template <class T>
HOT_PATH_INLINE uint32_t pair_of(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same<T, __half>::value)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

#endif

template <class Plan, class Body>
Error with_narrow_dtype(const Plan& plan, Body body) {
  return on_device(plan.device, [&]() -> Error {
    if (plan.dtype == kFloat32) return "these kernels take 16-bit types";
    return plan.dtype == kFloat16 ? body(__half{}) : body(Bfloat16{});
  });
}

// Launches a kernel with `bytes` for shared_memory().
template <class... Parameters>
Error launch_large(void (*kernel)(Parameters...), dim3 blocks, unsigned threads, int bytes, Executor stream,
                   std::decay_t<Parameters>... arguments) {
  if (blocks.x == 0) return nullptr;
  void* addresses[] = {&arguments...};
  bytes += kAlignment;
  if (const Error error = describe(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes)))
    return error;
  return describe(cudaLaunchKernel((const void*)kernel, blocks, threads, addresses, bytes, cudaStream_t(stream)));
}

}  // namespace hot_path
