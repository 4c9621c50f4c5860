---
- name: Deploy
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Stage the release
      vars:
        vllm_server_reports: true
      block:
        - name: Stage the release
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: stage
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Roll it out
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: rollout
