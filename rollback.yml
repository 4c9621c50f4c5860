---
- name: Run the rollback playbook from this checkout
  ansible.builtin.import_playbook: playbooks/rollback.yml
