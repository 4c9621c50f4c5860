---
- name: Stage the earlier release on every node
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Stage the earlier release
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: stage_earlier

- name: Roll out
  ansible.builtin.import_playbook: parts/roll.yml
