---
- name: Find the state folder
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe
    tasks_from: inputs

- name: Verify the server
  ansible.builtin.import_tasks: examine.yml
  vars:
    vllm_health_checks: "{{ vllm_checks }}"
    vllm_health_secrets:
      api_key: "{{ vllm_api_key | default('') }}"
      env: "{{ vllm_secret_env | default({}) }}"
