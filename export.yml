---
- name: Run the export playbook from this checkout
  ansible.builtin.import_playbook: playbooks/export.yml
