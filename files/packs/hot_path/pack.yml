---
format: 1
name: hot_path
description: Compiled kernels for vLLM's hot ops, prefill attention, experts and the delta rule, with no fallback.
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
      - hot_path_project
      - hot_path_route_experts
      - hot_path_direct_experts
      - hot_path_sum_experts
      - hot_path_delta_rule
      - hot_path_weigh_scores
      - hot_path_launch_all
    self_test: vllm.hot_path.self_test

  # Optional because CUDA 11 cannot build it, and only Hopper GPUs use it. On those, the self-test fails without it.
  - name: hot_path_hopper
    toolchain: [nvcc]
    dest: vllm/hot_path/libhot_path_hopper.so
    sources: [csrc/hopper/*.cu]
    headers: [csrc/abi.h, csrc/cuda/device.cuh, csrc/hopper/*.cuh]
    flags: [-std=c++17, -O3, -Xcompiler=-fvisibility=hidden, "-gencode=arch=compute_90a,code=sm_90a"]
    load: library
    exports: [hot_path_prefill_attention, hot_path_grouped_experts]
    optional: true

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

# On NVIDIA GPUs vLLM would choose FlashAttention, which calls none of the attention ops. A CPU ignores this.
env:
  VLLM_ATTENTION_BACKEND: XFORMERS

forbid_log: ["Error in calling custom op"]

checks:
  - name: hot_path_bound
    inspect: processes
    expect:
      - "length(processes) > `0`"
      - "length(processes[?records.hot_path.ops]) == length(processes)"

  # Gives the next two checks a prefill and a decode to judge, whichever other checks there are.
  - name: hot_path_request
    request:
      path: /v1/completions
      body: {prompt: "One, two,", max_tokens: 3, ignore_eos: true, temperature: 0}
    expect:
      - status < `500`

  - name: hot_path_called
    description: >-
      The server has called the kernels, and no later code has taken the place of one. Leave an op that you replace on
      purpose out of FLEETOPS_HOT_PATH_OPS.
    inspect: processes
    expect:
      - "length(processes[].records.hot_path.replaced[]) == `0`"
      - >-
        length(processes[].records.hot_path.called[]) > `0`
        || length(processes[].records.hot_path.ops[]
        | [?contains(['rms_norm', 'fused_add_rms_norm', 'silu_and_mul', 'rotary_embedding', 'reshape_and_cache'], @)]) == `0`

  - name: hot_path_attention_called
    description: >-
      Decoding has reached the attention kernel. Set VLLM_ATTENTION_BACKEND to XFORMERS, or leave paged_attention_v1 out
      of FLEETOPS_HOT_PATH_OPS.
    inspect: processes
    expect:
      - >-
        length(processes[].records.hot_path.called[] | [?starts_with(@, 'paged_attention')]) > `0`
        || !contains(processes[].records.hot_path.ops[], 'paged_attention_v1')
