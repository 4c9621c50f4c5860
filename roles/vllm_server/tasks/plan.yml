---
- name: Plan the rollout
  ansible.builtin.set_fact:
    vllm_rollout: >-
      {{ ansible_play_batch | fleetops.vllm.rollout_plan(
           hostvars, label=vllm_label, budget=vllm_failure_budget, batch_size=vllm_batch_size,
           lost=ansible_play_hosts_all | difference(ansible_play_hosts),
           prepare=not ansible_check_mode, roll=not (ansible_check_mode or vllm_rehearse_only | bool)) }}
  run_once: true
  delegate_to: localhost
  delegate_facts: true
