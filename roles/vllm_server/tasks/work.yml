---
- name: Fetch kernels that other nodes lack
  fleetops.vllm.rollout:
    step: offer_kernels

- name: Fetch the answers that new servers must match
  fleetops.vllm.rollout:
    step: offer_answers

- name: Fetch those of the servers that the run leaves out
  fleetops.vllm.rollout:
    step: ask_peer_for_answers
  delegate_to: "{{ vllm_server_peer }}"
  loop: "{{ vllm_server_plan.peers }}"
  loop_control:
    loop_var: vllm_server_peer
  run_once: true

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

- name: Tell the fleet which servers are stopped
  fleetops.vllm.rollout:
    step: tell_peer
  delegate_to: "{{ vllm_server_peer }}"
  loop: "{{ vllm_server_turn.listeners }}"
  loop_control:
    loop_var: vllm_server_peer
  run_once: true
