---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Restart the servers in turns
  ansible.builtin.import_playbook: ../../playbooks/restart.yml
