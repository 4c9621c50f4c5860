---
- name: Fetch the release's files, and write them on the controller
  fleetops.vllm.export:
    state_dir: "{{ vllm_state_dir }}"
    secrets: "{{ vllm_server_secrets }}"
    dest: "{{ vllm_export_dir }}"
    release: "{{ vllm_export_release }}"
    image: "{{ vllm_export_image }}"
  register: vllm_server_exported

- name: Note the result
  fleetops.vllm.rollout:
    step: note
    result: "{{ vllm_server_exported }}"
