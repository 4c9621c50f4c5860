---
- name: Run the compare playbook from this checkout
  ansible.builtin.import_playbook: playbooks/compare.yml
