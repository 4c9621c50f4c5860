---
# move.yml for the hosts of a replica.
- name: Stage what a replica that has failed returns to
  fleetops.vllm.rollout:
    step: aim
    secrets: "{{ vllm_server_secrets }}"

- name: Note that the replica leaves service
  fleetops.vllm.rollout:
    step: leave
    secrets: "{{ vllm_server_secrets }}"
  register: vllm_outcome

- name: Run the hook that takes its head out of service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_before_drain_tasks }}"

- name: Drain and stop the head
  fleetops.vllm.rollout:
    step: stop_head
    secrets: "{{ vllm_server_secrets }}"

- name: Stop, commit and start the other ranks
  fleetops.vllm.rollout:
    step: start_rank
    secrets: "{{ vllm_server_secrets }}"

- name: Commit and start the head, and verify the replica through it
  fleetops.vllm.rollout:
    step: switch
    secrets: "{{ vllm_server_secrets }}"

- name: See that every other rank runs the release
  fleetops.vllm.rollout:
    step: verify_rank
    secrets: "{{ vllm_server_secrets }}"

- name: Accept the release on every rank
  fleetops.vllm.rollout:
    step: admit
    secrets: "{{ vllm_server_secrets }}"
  register: vllm_outcome

- name: Run the hook that puts the head back in service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_after_verify_tasks }}"

- name: Return to service, and see that the replica stays well
  fleetops.vllm.rollout:
    step: settle
    secrets: "{{ vllm_server_secrets }}"
