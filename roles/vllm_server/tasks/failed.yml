---
# For the `rescue` of a block with `vllm_server_reports`.
# A failure is data until the report, so that every run ends with a line a node.
- name: Note the failure
  fleetops.vllm.rollout:
    step: note
    result: "{{ ansible_failed_result | combine({'failed': true}) }}"
