---
vllm_python: /opt/vllm/bin/python
vllm_env:
  PYTHONPATH: ""  # a lab node looks like a CoreX one, whose own vLLM would come first
  OMP_NUM_THREADS: "1"
vllm_roots: active
vllm_packs: [cpu_current]
vllm_args:
  served_model_name: smollm2
  dtype: float32
  max_model_len: 640
  enforce_eager: true
  enable_prefix_caching: false
  kv_cache_memory_bytes: 268435456
  compilation_config: {custom_ops: [none]}
