---
- name: Probe the node
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe

- name: Stage the packs' files
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_patch
    tasks_from: stage

- name: Build the kernels
  ansible.builtin.import_tasks: build.yml
