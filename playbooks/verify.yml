---
- name: Verify the servers
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Verify the server
      vars:
        vllm_server_reports: true
        vllm_server_may_be_off: true
      block:
        - name: Verify the server
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_health

        - name: Note the result
          fleetops.vllm.rollout:
            step: note
            result: "{{ vllm_health_result }}"
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
