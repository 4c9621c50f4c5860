---
- name: Stage the release
  ansible.builtin.import_tasks: stage.yml

- name: Roll it out
  ansible.builtin.import_tasks: rollout.yml
