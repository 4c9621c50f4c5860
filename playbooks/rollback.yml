---
- name: Roll back
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Read the deploys
      block:
        - name: Read the deploys
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: stage_earlier
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Roll back
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: rollback
