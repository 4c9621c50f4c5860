---
- name: Bring the model from its source
  ansible.builtin.include_tasks: model.yml
  when: vllm_model_source is truthy

- name: Probe the node, and stage the release
  fleetops.vllm.rollout:
    step: stage
    settings: "{{ vllm_server_node | combine(vllm_server_stopping, vllm_server_rolling) }}"
    release: "{{ vllm_server_release }}"
    secrets: "{{ vllm_server_secrets }}"
  register: vllm_probe

- name: Stage it as one release with the replica's other ranks
  fleetops.vllm.rollout:
    step: stage_rank
    release: "{{ vllm_server_release }}"
    secrets: "{{ vllm_server_secrets }}"
  when: vllm_probe.is_rank | default(false)
