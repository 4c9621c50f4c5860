---
- name: Probe the node
  fleetops.vllm.node_info:
    python: "{{ vllm_python | default(omit, true) }}"
    env: "{{ vllm_env }}"
    state_dir: "{{ vllm_state_dir }}"
    preflight: "{{ vllm_preflight }}"
    model: "{{ omit if vllm_service_manager | default('') == 'baked' else vllm_model | default(omit, true) }}"
    args: "{{ vllm_args | default(omit) }}"
  register: vllm_probe
