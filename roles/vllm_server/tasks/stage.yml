---
- name: Bring the model from its source
  ansible.builtin.include_tasks: stage_model.yml
  when: vllm_model_source is truthy

- name: Probe the node, and stage the release
  fleetops.vllm.rollout:
    verb: deploy
  register: vllm_probe
  when: vllm_model_source is not truthy or vllm_server_look.awaits_model | default(false)

- name: Stage it as one release with the replica's other ranks
  fleetops.vllm.rollout:
    step: stage_rank
  when: vllm_probe.is_rank | default(false)
