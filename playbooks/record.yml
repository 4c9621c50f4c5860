---
- name: Record a trusted server's answers
  # An address needs no inventory.
  hosts: >-
    {{ 'localhost' if vllm_record_from | default(none) and not groups['all']
    else groups['all'] | fleetops.vllm.all_hosts }}
  gather_facts: false
  tasks:
    - name: Record the answers
      vars:
        vllm_server_reports: true
      block:
        - name: Record the answers
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_health
            tasks_from: record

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
