---
- name: See whether the service can be removed
  fleetops.vllm.rollout:
    verb: remove

- name: Remove it
  ansible.builtin.import_tasks: rollout.yml
