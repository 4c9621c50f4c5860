---
- name: Read the node's deploys
  fleetops.vllm.rollout:
    step: read_history
    settings: "{{ vllm_server_node | combine(vllm_server_stopping, vllm_server_rolling) }}"
    secrets: "{{ vllm_server_secrets }}"
