---
- name: Restart the servers in turns
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Restart the servers in turns
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: restart
