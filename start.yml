---
- name: Run the start playbook from this checkout
  ansible.builtin.import_playbook: playbooks/start.yml
