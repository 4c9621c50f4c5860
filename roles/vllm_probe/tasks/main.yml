---
- name: Give the node its runtime
  fleetops.vllm.runtime:
  when: vllm_runtime is truthy or vllm_command is truthy
  register: vllm_probe_runtime

- name: Probe the node
  fleetops.vllm.node_info:
    python: "{{ vllm_probe_runtime.python | default(vllm_python) | default(omit, true) }}"
    image: "{{ vllm_probe_runtime.image | default(omit) }}"
    env: "{{ vllm_env }}"
    command: "{{ vllm_command }}"
    state_dir: "{{ vllm_state_dir }}"
    preflight: "{{ vllm_preflight }}"
    model: "{{ '' if vllm_service_manager | default('') == 'baked' else vllm_model | default(omit, true) }}"
    args: "{{ vllm_args | default(omit) }}"
  register: vllm_probe
