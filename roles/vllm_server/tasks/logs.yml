---
- name: Read the server's log
  fleetops.vllm.rollout:
    step: logs
    settings: "{{ vllm_server_node }}"
    secrets: "{{ vllm_server_secrets }}"
