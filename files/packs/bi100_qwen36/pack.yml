---
format: 1
name: bi100_qwen36
description: Qwen3.6-35B-A3B on BI-V100, as one revision of patch_ops.sh installs it. Prefer bi100_script.
requires:
  packages: {vllm: "==0.6.3"}
  platform: [corex]
  payload: the top of the checkout that holds qwen3_6_scripts/ and ex_engine/
conflicts: [engine_fixes, qwen3_parsers]
follows:
  src: qwen3_6_scripts/patch_ops.sh
  sha256:
    - caa45750909f785242770a0540357e899a129603537613dab60bd24efb2ca23f
    - f1db6049573225786b09c64e4e6827a59243c7c46dd7afa2aaaaedf91d7cf17b  # the collection's test checkout
  instead: bi100_script

# The order is that of patch_ops.sh, and it matters: scripts edit files that earlier steps wrote.
steps:
  - wheel: {src: qwen3_6_scripts/wheels/transformers-4.55.3*.whl}
    why: >-
      The model needs transformers 4.55.3, and a deploy downloads nothing. Put that wheel into qwen3_6_scripts/wheels/,
      or let the playbook fleetops.vllm.bi100_fetch download it.

  # Core overrides
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/evictor_v2.py
      dest: vllm/core/evictor_v2.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/block/cpu_kv_content_cache.py
      dest: vllm/core/block/cpu_kv_content_cache.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/block/cpu_gpu_block_allocator.py
      dest: vllm/core/block/cpu_gpu_block_allocator.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/block/prefix_caching_block.py
      dest: vllm/core/block/prefix_caching_block.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/block/block_table.py
      dest: vllm/core/block/block_table.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/core/block_manager_v2.py
      dest: vllm/core/block_manager_v2.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/sampling_params.py
      dest: vllm/sampling_params.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/model_executor/sampling_metadata.py
      dest: vllm/model_executor/sampling_metadata.py
      mode: "0644"
  - copy:
      src: qwen3_6_scripts/vendor_overrides/vllm/model_executor/layers/sampler.py
      dest: vllm/model_executor/layers/sampler.py
      mode: "0644"

  # CoreX binaries
  - copy: {checksums: qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10/SHA256SUMS, dest: vllm/, mode: "0755"}
    why: The model's fused kernels, built for CoreX 3.2.3 and ivcore10.

  # Runtime modules
  - copy: {src: qwen3_6_scripts/bi100_env.py, dest: vllm/}
  - copy: {src: qwen3_6_scripts/bi100_profile.py, dest: vllm/}
  - copy: {src: qwen3_6_scripts/block_major_kv_cache.py, dest: vllm/}
  - copy: {src: qwen3_6_scripts/gdn_prefix.py, dest: vllm/}

  # KV cache and attention
  - script: {src: qwen3_6_scripts/patch_corex_swap_blocks.py, needs: [patch_utils.py]}
    why: The vendor's swap_blocks calls a function that its library lacks.
  - script: {src: qwen3_6_scripts/patch_block_major_cache_engine.py, needs: [patch_utils.py]}
    why: Connects the cache engine to block_major_kv_cache.
  - script: {src: qwen3_6_scripts/patch_worker_cache_transfer_order.py, needs: [patch_utils.py]}
    why: Sets the order in which a worker moves cache blocks.
  - copy: {src: qwen3_6_scripts/paged_attn.py, dest: vllm/attention/ops/}
    why: Prefill over a cached prefix in PyTorch, since a Triton kernel hangs this GPU.
  - script: {src: qwen3_6_scripts/patch_model_runner.py, needs: [patch_utils.py]}
    why: A chunk beyond the cached prefix needs the whole block table.

  # Start-up
  - script: {src: qwen3_6_scripts/patch_executor_startup_debug.py, needs: [patch_utils.py]}
    why: Diagnostics for the start of the workers.
  - script: {src: qwen3_6_scripts/patch_worker_startup_profile_guard.py, needs: [patch_utils.py]}
    why: Guards the profiling run at start-up.
  - script: {src: qwen3_6_scripts/patch_block_major_worker_capacity.py, needs: [patch_utils.py]}
    why: Fits the worker's cache capacity to the block-major cache.

  # The model, in transformers and then in vLLM
  - copy: {src: qwen3_6_scripts/qwen3_5, dest: transformers/models/qwen3_5/}
  - copy: {src: qwen3_6_scripts/qwen3_5_moe, dest: transformers/models/qwen3_5_moe/}
  - script: {src: qwen3_6_scripts/patch_transformers_qwen3_5.py, needs: [patch_utils.py], packages: [transformers]}
    why: Makes the two model types known to transformers.
  - copy: {src: qwen3_6_scripts/mamba_cache.py, dest: vllm/model_executor/models/}
  - copy: {src: qwen3_6_scripts/qwen3_5.py, dest: vllm/model_executor/models/}
  - script: {src: qwen3_6_scripts/patch_vllm_qwen3_5.py, needs: [patch_utils.py]}
    why: Adds the model to vLLM's registry.

  # Scheduler and prefill
  - copy: {src: qwen3_6_scripts/sequence.py, dest: vllm/}
    why: A prefill chunk without a new token must not count the prompt as output.
  - copy: {src: qwen3_6_scripts/scheduler.py, dest: vllm/core/}
    why: Counts a request's cached tokens.
  - script: {src: qwen3_6_scripts/patch_block_manager_cache_trace.py, needs: [patch_utils.py]}
    why: Traces first allocations, in the block manager that was replaced above.
  - script: {src: qwen3_6_scripts/patch_xformers_sdpa_seq.py, needs: [patch_utils.py]}
    why: The vendor's flash attention cannot serve a head size of 256.
  - script: {src: qwen3_6_scripts/patch_xformers_profile.py, needs: [patch_utils.py]}
    why: Profiling for the attention backend.

  # Serving layer
  - copy: {src: qwen3_6_scripts/qwen3coder_tool_parser.py, dest: vllm/entrypoints/openai/tool_parsers/}
  - script: {src: qwen3_6_scripts/patch_vllm_tool_parser.py, needs: [patch_utils.py]}
    why: Registers `--tool-call-parser qwen3_coder`.
  - copy: {src: qwen3_6_scripts/reasoning, dest: vllm/reasoning/}
    why: Provides `--reasoning-parser qwen3`.
  - copy: {src: qwen3_6_scripts/protocol.py, dest: vllm/entrypoints/openai/}
  - copy: {src: qwen3_6_scripts/cli_args.py, dest: vllm/entrypoints/openai/}
  - copy: {src: qwen3_6_scripts/serving_chat.py, dest: vllm/entrypoints/openai/}
  - copy: {src: qwen3_6_scripts/serving_tokenization.py, dest: vllm/entrypoints/openai/}
  - copy: {src: qwen3_6_scripts/api_server.py, dest: vllm/entrypoints/openai/}
  - copy: {src: qwen3_6_scripts/chat_utils.py, dest: vllm/entrypoints/}

  # ex_engine, as a package of its own and inside vLLM. The checkout's python/__init__.py replaces the empty one.
  - copy: {content: "", dest: ex_engine/__init__.py}
  - copy: {content: "", dest: ex_engine/python/__init__.py}
  - copy: {src: ex_engine/python/*.py, dest: ex_engine/python/}
  - copy: {src: ex_engine/python/ix_unified.py, dest: vllm/, optional: true}
  - copy: {src: ex_engine/python/corex_so_loader.py, dest: vllm/, optional: true}
  - copy: {src: ex_engine/python/moe_fused_dispatch.py, dest: vllm/, optional: true}
  - copy: {src: ex_engine/python/ex_topk_bridge.py, dest: vllm/, optional: true}

kernels:
  - name: moe_topk
    toolchain: [corex]
    command: [bash, ex_engine/build_moe_topk.sh]
    inputs: [ex_engine/build_moe_topk.sh, ex_engine/csrc]
    outputs:
      - {src: ex_engine/build/*.so, dest: [ex_engine/build/, ex_engine/]}
    ends_with_gpu_test: true
    optional: true
  - name: ix_unified_bridge
    toolchain: [corex]
    command: [bash, ex_engine/build_unified_bridge.sh]
    inputs: [ex_engine/build_unified_bridge.sh, ex_engine/csrc]
    outputs:
      - {src: ex_engine/build/ix_unified_bridge*.so, dest: vllm/}
    preload: [ixformer]
    optional: true

imports:
  # The model passes over a binary that does not load, and logs nothing.
  - vllm/*.so
  - transformers.models.qwen3_5
  - transformers.models.qwen3_5_moe
  - vllm._custom_ops
  - vllm.model_executor.models.qwen3_5
  - vllm.entrypoints.openai.api_server

# With any of these in its log the server still answers, but slowly or wrongly.
forbid_log:
  - FusedMoE native kernel failed
  - NaN in prefill
  - flash_qla_sm70 failed
  - ix_bridge MoE failed
  - PyTorch fallback (SLOW)
