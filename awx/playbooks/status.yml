---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Show the fleet
  ansible.builtin.import_playbook: ../../playbooks/status.yml
