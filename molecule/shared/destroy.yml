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
      # The scenarios of one `make test` share a lab, which it removes itself.
      when: not lookup('ansible.builtin.env', 'FLEETOPS_KEEP_LAB')
