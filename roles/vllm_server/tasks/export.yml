---
- name: Fetch the release's files, and write them on the controller
  fleetops.vllm.export:
  register: vllm_server_exported

- name: Note the result
  fleetops.vllm.rollout:
    step: note
    result: "{{ vllm_server_exported }}"
