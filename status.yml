---
- name: Run the status playbook from this checkout
  ansible.builtin.import_playbook: playbooks/status.yml
