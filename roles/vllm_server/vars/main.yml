---
vllm_server_inputs:
  model: "{{ vllm_model }}"
  args: "{{ vllm_args }}"
  host: "{{ vllm_host }}"
  port: "{{ vllm_port }}"
  allow_unauthenticated: "{{ vllm_allow_unauthenticated }}"
  manager: "{{ vllm_service_manager }}"
  name: "{{ vllm_service_name }}"
  user: "{{ vllm_user }}"
  stop_timeout: "{{ vllm_stop_timeout }}"
vllm_server_secrets:
  api_key: "{{ vllm_api_key }}"
  env: "{{ vllm_secret_env }}"
vllm_server_legacy:
  stop: "{{ vllm_legacy_stop }}"
  start: "{{ vllm_legacy_start }}"
  port: "{{ vllm_legacy_port }}"

# The fleet's plan. It is kept on localhost, where a play's `hosts` and `serial` can read it.
vllm_server_rollout: "{{ hostvars['localhost']['vllm_rollout'] | default({}) }}"
