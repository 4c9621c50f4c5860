---
format: 1
name: hot_path
description: Compiled kernels for vLLM's hot ops, bound in every process, with no fallback.
requires:
  packages:
    vllm: "==0.6.3"

steps:
  - copy: {src: hot_path, dest: vllm/hot_path/}
  - append:
      path: vllm/_custom_ops.py
      content: |


        from vllm.hot_path import binding as _hot_path_binding  # noqa: E402

        _hot_path_binding.bind(globals())
    why: Callers look ops up in this module at call time, so rebinding them at its end reaches every process.

kernels:
  - name: hot_path_cpu
    toolchain: [host]
    dest: vllm/hot_path/libhot_path.so
    sources: [csrc/cpu/*.cpp]
    headers: [csrc/abi.h, csrc/cpu/*.h]
    flags: [-std=c++17, -O3, -fopenmp, -ffp-contract=fast, -fno-math-errno, -fvisibility=hidden, -Wno-psabi]
    link_flags: [-fopenmp]
    load: library
    exports: &exports
      - hot_path_device
      - hot_path_variant
      - hot_path_rms_norm
      - hot_path_fused_add_rms_norm
      - hot_path_silu_and_mul
      - hot_path_rotary_embedding
      - hot_path_reshape_and_cache
      - hot_path_topk_softmax
      - hot_path_paged_attention
      - hot_path_copy_blocks
      - hot_path_swap_blocks
    self_test: vllm.hot_path.self_test

  - name: hot_path_cuda
    toolchain: [nvcc, corex]
    dest: vllm/hot_path/libhot_path.so
    sources: [csrc/cuda/*.cu]
    headers: [csrc/abi.h, csrc/cuda/*.cuh]
    flags:
      nvcc: [-std=c++17, -O3, -Xcompiler=-fvisibility=hidden]
      corex: [-std=c++17, -O3, -fvisibility=hidden]
    load: library
    exports: *exports
    self_test: vllm.hot_path.self_test

imports: [vllm._custom_ops]

forbid_log: ["Error in calling custom op"]

checks:
  - name: hot_path_bound
    inspect: processes
    expect:
      - "length(processes) > `0`"
      - "length(processes[?records.hot_path.ops]) == length(processes)"
