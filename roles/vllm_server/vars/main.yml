---
# The model module's settings.
vllm_server_source:
  source: "{{ vllm_model_source }}"
  model: "{{ vllm_model }}"
  args: "{{ vllm_args }}"
  command: "{{ vllm_command }}"
  python: "{{ vllm_python }}"
  env: "{{ vllm_env }}"
  runtime: "{{ vllm_runtime }}"
  secret_env: "{{ vllm_secret_env }}"
  bandwidth: "{{ vllm_model_bandwidth }}"
  peers: "{{ vllm_model_peers }}"
  peer_address: "{{ vllm_model_peer_address or vllm_address or ansible_host | default(inventory_hostname) }}"
  peer_port: "{{ vllm_model_peer_port }}"

vllm_server_source_state_dir: >-
  {{ hostvars[vllm_model_source.host | default(inventory_hostname)].vllm_state_dir | default(vllm_state_dir) }}

vllm_server_secrets:
  api_key: "{{ vllm_api_key }}"
  env: "{{ vllm_secret_env }}"
