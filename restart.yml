---
- name: Run the restart playbook from this checkout
  ansible.builtin.import_playbook: playbooks/restart.yml
