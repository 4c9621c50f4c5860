---
- name: Show the fleet
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Show the fleet
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: status
