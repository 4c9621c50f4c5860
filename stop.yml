---
- name: Run the stop playbook from this checkout
  ansible.builtin.import_playbook: playbooks/stop.yml
