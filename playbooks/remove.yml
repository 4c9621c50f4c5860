---
- name: Remove the service, and restore the vendor's files
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Prepare the removal
      block:
        - name: Prepare the removal
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: stage_removal
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Remove it
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: rollout
      vars:
        vllm_server_secrets: {}  # it starts no new server, so it runs without the vault
