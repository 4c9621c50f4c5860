---
- name: Stage the release on every node
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Probe and stage
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: stage

- name: Build and rehearse, while the old servers keep serving
  hosts: "{{ hostvars['localhost']['vllm_rollout']['preparing'] | default('!all') }}"
  gather_facts: false
  tasks:
    - name: Build and rehearse
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: rehearse

- name: Roll out
  ansible.builtin.import_playbook: parts/roll.yml
