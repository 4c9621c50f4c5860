---
- name: Try the packs on another vLLM
  # No node is contacted, so none is needed.
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts if groups['all'] or ansible_limit is defined else 'localhost' }}"
  gather_facts: false
  tasks:
    - name: Check the packs
      vars:
        vllm_server_reports: true
      block:
        - name: Check the packs
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: upgrade_check
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
