---
- name: Install the routers
  ansible.builtin.import_playbook: ../../playbooks/router.yml
