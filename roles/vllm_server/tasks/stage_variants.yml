---
- name: Bring the model from its source
  ansible.builtin.include_tasks: model.yml
  when: vllm_model_source is truthy

- name: Stage, build and rehearse each variant
  fleetops.vllm.rollout:
    verb: compare
