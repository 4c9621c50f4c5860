---
- name: Read the server's log
  fleetops.vllm.rollout:
    verb: logs

- name: Report
  ansible.builtin.import_tasks: report.yml
