---
# The controller's copy of the checkout that holds qwen3_6_scripts/.
bi100_checkout: /workspace

# The four cards that serve. The last four of eight, as patch_ops.sh recommends.
bi100_gpus: 4,5,6,7

vllm_packs:
  # Runs the checkout's patch_ops.sh. If that prints a warning that is harmless, add `accept: [TEXT]` here.
  - {name: bi100_script, payload: "{{ bi100_checkout }}"}
  - honor_host
  # - hot_path

# An image build sees no GPU to read this from.
vllm_kernel_arch: ivcore10

vllm_model: /workspace/models/Qwen3.6-35B-A3B
vllm_host: 0.0.0.0
vllm_port: 1111

# ansible-vault create inventories/bi100/group_vars/gpu-nodes/vault.yml
vllm_api_key: "{{ vault_vllm_api_key }}"

# The flags in the comment of older patch_ops.sh, with a context of 262,144 tokens, run out of memory in service.
vllm_args:
  served_model_name: llm
  max_model_len: 131072
  trust_remote_code: true
  tensor_parallel_size: 4
  gpu_memory_utilization: 0.92
  max_num_seqs: 2
  dtype: half
  enforce_eager: true
  disable_log_requests: true
  disable_frontend_multiprocessing: true
  max_num_batched_tokens: 4096
  enable_chunked_prefill: true
  enable_prefix_caching: true
  enable_auto_tool_choice: true
  tool_call_parser: qwen3_coder
  reasoning_parser: qwen3

# The probe adds CoreX's PATH, PYTHONPATH and LD_LIBRARY_PATH.
vllm_env:
  CUDA_VISIBLE_DEVICES: "{{ bi100_gpus }}"
  VLLM_ENGINE_ITERATION_TIMEOUT_S: "3600"
  VLLM_ATTENTION_BACKEND: XFORMERS
  ENABLE_CUSTOM_IPC: "1"
  OMP_NUM_THREADS: "1"
  # expandable_segments:True crashes the loading of the model.
  PYTORCH_CUDA_ALLOC_CONF: max_split_size_mb:512
  # The prebuilt corex_moe_direct_routed.so computes wrongly on this card's 64-wide warps. Set "1" only if your
  # patch_ops.sh builds it anew.
  BI100_MOE_COREX_DIRECT_ROUTED: "0"
  BI100_GDN_COREX_PACKED_DECODE: "1"
  BI100_MOE_COREX_TOPK_SOFTMAX: "1"
  BI100_HYBRID_KV_ACCOUNTING: full_attention
  BI100_GDN_CACHE_POLICY: admission64
  BI100_GDN_RESTORE_MODE: hybrid64

# Not two_choices: a request with n=2 reaches the vendor's broken copy_blocks.
vllm_checks: [default, chat, long_prompt, cached_prefix, tool_call, reasoning, image, malformed]

# The checkout's engine dies if two prompts are prefilled in one step, so a deploy sends one request at a time.
vllm_agreement: serial

# A prompt of nearly max_model_len, so that flags which run out of memory fail here and not in service.
vllm_load: {concurrency: 1, requests: 1, timeout: 3600}

# The model thinks before it answers, so a check may ask for 1,536 tokens.
vllm_request_timeout: 600

# The first deploy to a node that patch_ops.sh has patched needs these three. See docs/migrating.md.
# vllm_originals: /path/to/originals.tar.gz
# vllm_legacy_stop: /opt/serve/stop.sh
# vllm_legacy_start: /opt/serve/start.sh
