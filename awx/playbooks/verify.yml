---
- name: Read the survey
  ansible.builtin.import_playbook: parts/answers.yml

- name: Verify the servers
  ansible.builtin.import_playbook: ../../playbooks/verify.yml
