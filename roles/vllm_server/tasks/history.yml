---
- name: Read the node's history
  fleetops.vllm.rollout:
    verb: history

- name: Report
  ansible.builtin.import_tasks: report.yml
