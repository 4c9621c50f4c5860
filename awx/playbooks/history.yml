---
- name: Show who did what
  ansible.builtin.import_playbook: ../../playbooks/history.yml
