---
format: 1
name: bi100_corex_modules
description: What the early patch_ops.sh installs beyond bi100_qwen36, from the same checkout.
requires:
  packages: {vllm: "==0.6.3"}
  packs: [bi100_qwen36]
  platform: [corex]
  payload: the top of the checkout that holds qwen3_6_scripts/ and ex_engine/

# Left out on purpose: registry.py would undo the aliases of bi100_qwen36; patch_xformers_sdpa_batch.py and
# tool_parsers_init.py change nothing on top of it; and nothing in the checkout builds moe_ops_v055.
steps:
  - copy: {src: ex_engine/python/corex_gdn.py, dest: vllm/model_executor/models/}
  - copy: {src: ex_engine/python/corex_moe.py, dest: vllm/model_executor/models/}
  - copy: {src: ex_engine/python/corex_fa2.py, dest: vllm/model_executor/models/}
  - copy: {src: qwen3_6_scripts/prefix_prefill.py, dest: vllm/attention/ops/, optional: true}
    why: Defines context_attention_fwd for code that still imports it.
  - copy: {src: qwen3_6_scripts/_custom_ops.py, dest: vllm/}
    why: Takes topk_softmax from the binary built below. It replaces the file that the scripts of bi100_qwen36 edited.
  - copy: {src: qwen3_6_scripts/flash_qla_sm70, dest: vllm/model_executor/models/flash_qla_sm70/, optional: true}
    why: The model uses this kernel whenever the folder is there. It compiles on first use, and has produced NaN.

  # Sources that ex_engine compiles at run time
  - copy: {src: ex_engine/csrc/ix_full_bridge.cpp, dest: ex_engine/csrc/, optional: true}
  - copy: {src: ex_engine/csrc/moe_topk_softmax_v3.cu, dest: ex_engine/csrc/, optional: true}
  - copy: {src: ex_engine/csrc/moe_v055, dest: ex_engine/csrc/moe_v055/, optional: true}

  # A second ex_engine, beside the model
  - copy: {content: "", dest: vllm/model_executor/models/ex_engine/__init__.py}
  - copy: {content: "", dest: vllm/model_executor/models/ex_engine/python/__init__.py}
  - copy: {src: ex_engine/python/*.py, dest: vllm/model_executor/models/ex_engine/python/}
  - copy: {src: ex_engine/csrc/ix_full_bridge.cpp, dest: vllm/model_executor/models/ex_engine/csrc/, optional: true}

kernels:
  - name: moe_topk_top_level
    toolchain: [corex]
    command: [bash, ex_engine/build_moe_topk.sh]
    inputs: [ex_engine/build_moe_topk.sh, ex_engine/csrc]
    outputs:
      - {src: ex_engine/build/*.so, dest: [./, vllm/model_executor/models/ex_engine/]}
    ends_with_gpu_test: true
    optional: true

imports:
  - vllm._custom_ops
  - vllm.model_executor.models.corex_gdn
  - vllm.model_executor.models.corex_moe
  - vllm.model_executor.models.corex_fa2
