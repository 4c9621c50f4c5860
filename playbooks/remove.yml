---
- name: Remove the service, and restore the vendor's files
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Remove the service, and restore the vendor's files
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: remove
