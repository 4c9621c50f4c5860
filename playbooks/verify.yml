---
- name: Verify the servers
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Verify the servers
      block:
        - name: Verify the server
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_health

        - name: Note the result
          ansible.builtin.set_fact:
            vllm_outcome: "{{ vllm_health_result }}"
      rescue:
        - name: Note the failure
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed
          vars:
            vllm_server_so_far: {}

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
      vars:
        vllm_server_rolls: false
