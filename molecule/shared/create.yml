---
- name: Boot pristine lab nodes
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Boot as many as the inventory has, in the lab that is up or in a new one
      ansible.builtin.command:
        cmd: "{{ ansible_playbook_python | quote }} -m tools.lab up --pristine --nodes {{ groups['gpu-nodes'] | length }}"
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true
