---
vllm_host: 127.0.0.1
vllm_packs: [cpu_backend, honor_host, hot_path, extra_fields]
