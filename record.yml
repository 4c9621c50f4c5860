---
- name: Run the record playbook from this checkout
  ansible.builtin.import_playbook: playbooks/record.yml
