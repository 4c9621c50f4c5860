---
- name: Count failures against the budget
  ansible.builtin.set_fact:
    vllm_rollout: >-
      {{ ansible_play_batch | fleetops.vllm.rollout_advance(
           hostvars, rollout=vllm_server_rollout, lost=ansible_play_hosts_all | difference(ansible_play_hosts)) }}
  run_once: true
  delegate_to: localhost
  delegate_facts: true
