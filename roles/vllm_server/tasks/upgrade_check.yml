---
- name: Fetch the other vLLM, and try each step on the controller
  fleetops.vllm.upgrade_check: {}
  register: vllm_server_upgrade

- name: Note the result
  fleetops.vllm.rollout:
    step: note
    result: "{{ vllm_server_upgrade }}"
