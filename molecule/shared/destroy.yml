---
- name: Remove the lab
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Remove its processes, cgroups and links
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tools.lab, down]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true
