---
- name: Show the fleet
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Read the status
      block:
        - name: Read the status
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: status
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
