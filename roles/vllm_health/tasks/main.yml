---
- name: Find the state folder
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe
    tasks_from: inputs

- name: Verify the server
  ansible.builtin.import_tasks: examine.yml
  vars:
    vllm_health_checks: "{{ vllm_checks }}"
