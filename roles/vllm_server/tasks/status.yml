---
- name: Probe the node, hash its files and ask its server
  fleetops.vllm.rollout:
    step: status
    settings: "{{ vllm_server_node }}"
