---
- name: Boot pristine lab nodes
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Replace any lab of this checkout with a new one, of as many nodes as the inventory has
      ansible.builtin.command:
        argv: "{{ [ansible_playbook_python, '-m', 'tools.lab'] + item }}"
        chdir: "{{ playbook_dir }}/../.."
      loop:
        - [down]
        - [up, --nodes, "{{ groups['gpu-nodes'] | length | string }}"]
      changed_when: true
