---
- name: See whether the server is stopped
  fleetops.vllm.rollout:
    verb: deploy
    step: before_model
  register: vllm_server_look

- name: Bring the model
  ansible.builtin.include_tasks: model.yml
  when: vllm_server_look.awaits_model | default(false)
