---
- name: Stop the servers, and keep them down
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Stop the servers, and keep them down
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: stop
