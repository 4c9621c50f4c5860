---
- name: Run the upgrade_check playbook from this checkout
  ansible.builtin.import_playbook: playbooks/upgrade_check.yml
