---
- name: Show the servers' logs
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Read the log
      block:
        - name: Read the log
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: logs
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
