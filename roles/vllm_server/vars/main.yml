---
vllm_server_secrets:
  api_key: "{{ vllm_api_key }}"
  env: "{{ vllm_secret_env }}"
