---
# Ansible has no `while`. This queues twice as many turns each time, so it nests only a few levels deep.
- name: Take the next turns
  ansible.builtin.include_tasks: turn.yml
  loop: "{{ vllm_server_turn.turns_ahead }}"
  loop_control:
    loop_var: vllm_server_turn_number

- name: Go on while a node has a turn
  ansible.builtin.include_tasks: turns.yml
  when: vllm_server_turn.moving | length > 0
