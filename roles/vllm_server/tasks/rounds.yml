---
- name: Run the hook that takes the node out of service
  ansible.builtin.import_tasks: hook.yml
  vars:
    vllm_server_hook: "{{ vllm_before_drain_tasks }}"

- name: Start and measure each variant, in rounds
  fleetops.vllm.rollout:
    step: take_rounds

- name: Return to the release that the node had
  ansible.builtin.import_tasks: move.yml
