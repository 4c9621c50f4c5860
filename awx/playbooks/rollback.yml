---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Roll back
  ansible.builtin.import_playbook: ../../playbooks/rollback.yml
