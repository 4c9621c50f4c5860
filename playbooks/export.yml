---
- name: Export the nodes' releases
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Export the release
      vars:
        vllm_server_reports: true
      block:
        - name: Export the release
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: export
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
