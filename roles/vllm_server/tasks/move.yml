---
- name: Note that the node leaves service
  fleetops.vllm.rollout:
    step: leave
    secrets: "{{ vllm_server_secrets }}"
  register: vllm_outcome

- name: Run the hook that takes the node out of service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_before_drain_tasks }}"

- name: Drain, stop, commit, start and verify
  fleetops.vllm.rollout:
    step: switch
    secrets: "{{ vllm_server_secrets }}"
  register: vllm_outcome

- name: Run the hook that puts the node back in service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_after_verify_tasks }}"

- name: Return to service, and see that the server stays well
  fleetops.vllm.rollout:
    step: settle
    secrets: "{{ vllm_server_secrets }}"
