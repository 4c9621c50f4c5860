---
- name: Start the servers that are stopped or down
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Start the servers that are stopped or down
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: start
