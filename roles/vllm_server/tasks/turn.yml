---
- name: Move the nodes whose turn it is
  ansible.builtin.include_tasks: move.yml
  when: inventory_hostname in vllm_server_turn.moving

- name: See that the other servers are still well
  fleetops.vllm.rollout:
    step: watch
  when: inventory_hostname in vllm_server_turn.watched

- name: Choose the nodes that move next
  fleetops.vllm.rollout:
    step: next_turn
  run_once: true
  register: vllm_server_turn
