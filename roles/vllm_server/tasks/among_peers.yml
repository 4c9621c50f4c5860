---
# --limit names the nodes to stop or start. The other servers still count for vllm_min_available.
- name: Choose the servers to look at that the run leaves out
  fleetops.vllm.rollout:
    step: choose_peers
  run_once: true
  register: vllm_server_peers

- name: Look at them
  fleetops.vllm.rollout:
    step: look_at_peer
  delegate_to: "{{ vllm_server_peer }}"
  loop: "{{ vllm_server_peers.hosts }}"
  loop_control:
    loop_var: vllm_server_peer
  run_once: true

- name: Take the turns
  ansible.builtin.import_tasks: rollout.yml
