---
- name: Fetch the other vLLM, and try each step on the controller
  fleetops.vllm.upgrade_check:
    packs: "{{ vllm_packs }}"
    payload_ref: "{{ vllm_payload_ref }}"
    to: "{{ vllm_upgrade_to }}"
    write_pins: "{{ vllm_write_pins }}"
  register: vllm_server_upgrade

- name: Note the result
  fleetops.vllm.rollout:
    step: note
    result: "{{ vllm_server_upgrade }}"
