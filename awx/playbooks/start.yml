---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Start the servers that are stopped or down
  ansible.builtin.import_playbook: ../../playbooks/start.yml
