---
- name: Run the logs playbook from this checkout
  ansible.builtin.import_playbook: playbooks/logs.yml
