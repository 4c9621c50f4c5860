---
- name: Note that the node leaves service
  fleetops.vllm.rollout:
    step: borrow
  register: vllm_outcome

- name: Try the variants, and return
  ansible.builtin.include_tasks: rounds.yml
  when: vllm_outcome.is_borrowed | default(false)

- name: Let go of the node
  fleetops.vllm.rollout:
    step: close

- name: Write the comparison
  fleetops.vllm.rollout:
    step: write_comparison

- name: Report
  ansible.builtin.import_tasks: report.yml
