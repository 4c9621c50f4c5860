---
- name: Run the remove playbook from this checkout
  ansible.builtin.import_playbook: playbooks/remove.yml
