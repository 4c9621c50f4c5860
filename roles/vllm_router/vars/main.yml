---
# The router module's settings.
vllm_router_settings:
  state_dir: "{{ vllm_router_state_dir }}"
  python: "{{ vllm_router_python }}"
  runtime: "{{ vllm_router_runtime }}"
  service_name: "{{ vllm_router_service_name }}"
  listen: "{{ vllm_router_listen }}"
  port: "{{ vllm_router_port }}"
  metrics_listen: "{{ vllm_router_metrics_listen }}"
  metrics_port: "{{ vllm_router_metrics_port }}"
  policy: "{{ vllm_router_policy }}"
  request_timeout: "{{ vllm_router_request_timeout }}"
  stop_timeout: "{{ vllm_router_stop_timeout }}"
  allow_unauthenticated: "{{ vllm_router_allow_unauthenticated }}"
