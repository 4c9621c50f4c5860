---
format: 1
name: bi100_script
description: Qwen3.6-35B-A3B on BI-V100, by running the checkout's own patch_ops.sh, whatever its revision.
requires:
  packages: {vllm: "==0.6.3"}
  platform: [corex]
  payload: the top of the checkout that holds qwen3_6_scripts/
conflicts: [bi100_qwen36, engine_fixes, qwen3_5, qwen3_parsers]

steps:
  - shell:
      src: qwen3_6_scripts/patch_ops.sh
      needs: [qwen3_6_scripts]
      needs_if_present: [ex_engine]
      at: /workspace
      packages: [transformers, ex_engine]
      # pins.sha256 has every Python file of the vendor's vLLM. The script chooses its own transformers.
      pinned: [vllm]
      # Not "warning:" or "Warning:", which every build and every import of torch prints.
      fail_on:
        - WARN
        - ERROR
        - FATAL
        - FAILED
        # The tags of its patchers and checkers. "[skip]" says that a change is there already.
        - "[warn]"
        - "[Warn]"
        - "[warning]"
        - "[Warning]"
        - "[error]"
        - "[Error]"
        - "[fatal]"
        - "[Fatal]"
        - "[fail]"
        - "[Fail]"
        - "[FAIL]"
        - "[failed]"
        - "[Failed]"
        - "Error:"
        - "error:"
        - Traceback (most recent call last)
        - No such file or directory
        - command not found
        - Permission denied
        - No space left
      accept:
        - Triton not installed
        - Running pip as the 'root' user
        # pip's remarks on other packages of the image. The rehearsal imports what matters.
        - pip's dependency resolver does not currently take into account
        - Ignoring invalid distribution
        - "WARNING: Error parsing"
        # As apt words it, without privileges. Early revisions try it for ninja, and go on without a network.
        - "(13: Permission denied)"
        # An early revision only copies binaries, and says so if the checkout has none.
        - no .so in ex_engine/build/
    why: >-
      It runs without a network. If it tries to download transformers, put the wheel into qwen3_6_scripts/wheels/, as
      the playbook fleetops.vllm.bi100_fetch does.

imports:
  # The model passes over a binary that does not load, and logs nothing.
  - "?vllm/*.so"
  # The first crashes a process that imports it alone. The second needs symbols that the vendor's library lacks.
  - "!vllm/ix_full_bridge*.so"
  - "!vllm/ix_unified_bridge*.so"
  - transformers
  - "?transformers/models/qwen3_5*/__init__.py"
  - vllm._custom_ops
  - vllm.model_executor.models.qwen3_5
  - vllm.entrypoints.openai.api_server

# With any of these in its log the server still answers, but slowly or wrongly.
forbid_log:
  - FusedMoE native kernel failed
  - hot-path patches failed
  - "patch_hot_path: 0/"  # of its kernels are available
  - "patch_hot_path: ✗"
  - NaN in prefill
  - flash_qla_sm70 failed
  - ix_bridge MoE failed
  - ix_fused_moe unavailable
  - ix_moe_bridge unavailable
  - PyTorch fallback (SLOW)

checks:
  - name: bi100_thinking_off
    description: With thinking off, the answer is prose. Without the script's fix of the chat template, it is "!!!!".
    request:
      path: /v1/chat/completions
      body:
        messages: [{role: user, content: "Say in one sentence why water is essential for life."}]
        chat_template_kwargs: {enable_thinking: false}
        max_tokens: 32
        temperature: 0
    expect:
      - status == `200`
      - "!is_garbage(text)"
