---
- name: Probe the node, hash its files and ask its server
  fleetops.vllm.rollout:
    verb: status

- name: Report
  ansible.builtin.import_tasks: report.yml
