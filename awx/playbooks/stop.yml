---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Stop the servers, and keep them down
  ansible.builtin.import_playbook: ../../playbooks/stop.yml
