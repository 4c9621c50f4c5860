---
- name: Read the node's deploys
  fleetops.vllm.rollout:
    step: read_history
    settings: "{{ vllm_server_settings }}"
