---
# One turn of a host, or of the hosts of a replica. A host that is alone has only a head.
- name: Stage what a node that has failed returns to
  fleetops.vllm.rollout:
    step: aim

- name: Note that the node leaves service
  fleetops.vllm.rollout:
    step: leave
  register: vllm_outcome

- name: Run the hook that takes the node out of service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_before_drain_tasks }}"

- name: Drain and stop the server, where that is a step of its own
  fleetops.vllm.rollout:
    step: stop_head

- name: Stop, commit and start the other ranks
  fleetops.vllm.rollout:
    step: switch_rank

- name: Drain, stop, commit, start and verify
  fleetops.vllm.rollout:
    step: switch

- name: See that every other rank runs the release
  fleetops.vllm.rollout:
    step: verify_rank

- name: Accept the release
  fleetops.vllm.rollout:
    step: admit
  register: vllm_outcome

- name: Run the hook that puts the node back in service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_after_verify_tasks }}"

- name: Return to service, and see that the server stays well
  fleetops.vllm.rollout:
    step: settle
