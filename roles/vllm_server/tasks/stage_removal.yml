---
- name: See whether the service can be removed
  fleetops.vllm.rollout:
    step: stage_removal
    settings: "{{ vllm_server_node | combine(vllm_server_stopping) }}"
