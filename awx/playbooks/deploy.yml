---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Deploy
  ansible.builtin.import_playbook: ../../playbooks/deploy.yml
