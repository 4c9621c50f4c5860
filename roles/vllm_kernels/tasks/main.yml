---
- name: Probe the node
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe

- name: Stage the packs' files
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_patch
    tasks_from: stage

- name: Build the kernels, or receive them from another node
  fleetops.vllm.build:
    state_dir: "{{ vllm_state_dir }}"
    release: "{{ vllm_patch_staged.release }}"
    kernels: "{{ vllm_kernels_lacking }}"
    share: "{{ vllm_kernels_lacking if ansible_play_batch | length > 1 else [] }}"
  vars:
    vllm_kernels_lacking: "{{ vllm_patch_staged.kernels | rejectattr('built') | map(attribute='key') | list }}"
  when: "'build' in vllm_patch_staged.todo and not ansible_check_mode"
  register: vllm_kernels_result
