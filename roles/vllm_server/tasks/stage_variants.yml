---
- name: Bring the model from its source
  ansible.builtin.include_tasks: model.yml
  when: vllm_model_source is truthy

- name: Stage, build and rehearse each variant
  fleetops.vllm.rollout:
    step: stage_variants
    settings: "{{ vllm_server_node | combine(vllm_server_stopping, vllm_server_rolling, vllm_server_comparing) }}"
    release: "{{ vllm_server_release }}"
    variants: "{{ vllm_variants }}"
    secrets: "{{ vllm_server_secrets }}"
