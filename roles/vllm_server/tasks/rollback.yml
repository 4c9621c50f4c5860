---
- name: Read the node's deploys
  fleetops.vllm.rollout:
    verb: rollback

- name: Choose the deploy to return to
  fleetops.vllm.rollout:
    step: choose_rollback
  run_once: true

- name: Stage the release that the node served then
  fleetops.vllm.rollout:
    step: stage_earlier

- name: Roll it out
  ansible.builtin.import_tasks: rollout.yml
