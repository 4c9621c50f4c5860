---
- name: Compare variants
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Prepare the variants
      vars:
        vllm_server_reports: true
      block:
        - name: Prepare the variants
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: stage_variants
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Compare them
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: compare
