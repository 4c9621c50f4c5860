---
# For all hosts of the play's batch at once. The deploy playbook has canaries and batches.
- name: Stage the release
  ansible.builtin.import_tasks: stage.yml

- name: Roll it out
  ansible.builtin.import_tasks: rollout.yml
  vars:
    vllm_server_at_once: true
