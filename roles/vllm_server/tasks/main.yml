---
# The whole way through for the hosts of the play's batch. The deploy playbook adds canaries and batches.
- name: Stage the release
  ansible.builtin.import_tasks: stage.yml

- name: Build and rehearse
  ansible.builtin.import_tasks: rehearse.yml
  when: not ansible_check_mode and not vllm_server_rollout.halted

- name: Replace the release
  ansible.builtin.include_tasks: roll.yml
  when: inventory_hostname in vllm_server_rollout.rest

- name: Report
  ansible.builtin.import_tasks: report.yml
