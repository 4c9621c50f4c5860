---
- name: Show who did what
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Show who did what
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: history
