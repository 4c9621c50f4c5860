---
- name: Roll back
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Roll back
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: rollback
