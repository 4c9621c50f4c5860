---
# One batch of a serial play. Once a canary has proven its kind, the other candidates of that kind wait for the batches.
- name: Replace the release
  ansible.builtin.include_tasks: roll.yml
  when:
    - not vllm_server_rollout.halted
    - (vllm_outcome.staged.kind in vllm_server_rollout.proven) != vllm_server_canaries

- name: Count failures against the budget
  ansible.builtin.import_tasks: advance.yml
