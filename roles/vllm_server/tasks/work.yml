---
- name: Fetch kernels that other nodes lack
  fleetops.vllm.rollout:
    step: offer_kernels

- name: Fetch the answers that new servers must match
  fleetops.vllm.rollout:
    step: offer_answers

- name: Build the kernels, or receive them from another node
  fleetops.vllm.rollout:
    step: build

- name: Rehearse beside the old server
  fleetops.vllm.rollout:
    step: rehearse

- name: Choose the nodes that move first
  fleetops.vllm.rollout:
    step: next_turn
  run_once: true
  register: vllm_server_turn

- name: Take the turns
  ansible.builtin.import_tasks: turns.yml

- name: Let go of the node
  fleetops.vllm.rollout:
    step: close
