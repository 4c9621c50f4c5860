---
- name: Run the bake playbook from this checkout
  ansible.builtin.import_playbook: playbooks/bake.yml
