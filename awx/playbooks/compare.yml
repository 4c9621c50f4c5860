---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Compare variants
  ansible.builtin.import_playbook: ../../playbooks/compare.yml
