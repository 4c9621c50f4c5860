---
- name: Run the history playbook from this checkout
  ansible.builtin.import_playbook: playbooks/history.yml
