---
- name: Run the router playbook from this checkout
  ansible.builtin.import_playbook: playbooks/router.yml
