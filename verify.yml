---
- name: Run the verify playbook from this checkout
  ansible.builtin.import_playbook: playbooks/verify.yml
