---
# Qwen3.6 on the vendor's untouched BI-V100 image. Nothing is downloaded. See docs/qwen3-5.md.
vllm_packs: [qwen3_6]

# The four cards that serve.
qwen3_6_gpus: 0,1,2,3

# An image build sees no GPU to read this from.
vllm_kernel_arch: ivcore10

vllm_model: /models/Qwen3.6-35B-A3B
vllm_host: 0.0.0.0

# ansible-vault create inventories/qwen3_6/group_vars/gpu-nodes/vault.yml
vllm_api_key: "{{ vault_vllm_api_key }}"

vllm_args:
  served_model_name: llm
  dtype: half
  enforce_eager: true
  tensor_parallel_size: 4
  max_model_len: 131072
  max_num_seqs: 16
  max_num_batched_tokens: 4096
  enable_chunked_prefill: true
  enable_prefix_caching: true
  enable_auto_tool_choice: true
  tool_call_parser: qwen3_coder
  reasoning_parser: qwen3
  disable_log_requests: true
  disable_frontend_multiprocessing: true

# The probe adds CoreX's PATH, PYTHONPATH and LD_LIBRARY_PATH.
vllm_env:
  CUDA_VISIBLE_DEVICES: "{{ qwen3_6_gpus }}"
  VLLM_ENGINE_ITERATION_TIMEOUT_S: "3600"
  ENABLE_CUSTOM_IPC: "1"
  OMP_NUM_THREADS: "1"
  # expandable_segments:True crashes the loading of the model.
  PYTORCH_CUDA_ALLOC_CONF: max_split_size_mb:512

vllm_checks: [default, chat, two_choices, long_prompt, cached_prefix, tool_call, reasoning, image, malformed]

# Two prompts of nearly max_model_len at once, so that flags which run out of memory fail here and not in service.
vllm_load: {concurrency: 2, requests: 2, timeout: 3600}

# The model thinks before it answers, so a check may ask for 1,536 tokens.
vllm_request_timeout: 600
