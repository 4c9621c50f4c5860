---
- name: Run the deploy playbook from this checkout
  ansible.builtin.import_playbook: playbooks/deploy.yml
