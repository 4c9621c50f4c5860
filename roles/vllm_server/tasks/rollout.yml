---
- name: Plan the rollout
  fleetops.vllm.rollout:
    step: make_plan
  run_once: true
  register: vllm_server_plan

- name: Carry out the plan
  ansible.builtin.include_tasks: work.yml
  when: vllm_server_plan.has_work

- name: Report
  ansible.builtin.import_tasks: report.yml
