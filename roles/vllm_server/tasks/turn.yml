---
# Two tasks, because ansible-core 2.16 cannot import from a file whose name depends on the host.
- name: Move the nodes whose turn it is
  ansible.builtin.include_tasks: move.yml
  when: inventory_hostname in vllm_server_turn.moving and inventory_hostname not in vllm_server_turn.ranks

- name: Move the replicas whose turn it is
  ansible.builtin.include_tasks: move_ranks.yml
  when: inventory_hostname in vllm_server_turn.moving and inventory_hostname in vllm_server_turn.ranks

- name: See that the other servers are still well
  fleetops.vllm.rollout:
    step: watch
    secrets: "{{ vllm_server_secrets }}"
  when: inventory_hostname in vllm_server_turn.watched

- name: Choose the nodes that move next
  fleetops.vllm.rollout:
    step: next_turn
  run_once: true
  register: vllm_server_turn
