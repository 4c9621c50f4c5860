---
- name: Build the kernels, or receive them from another node
  fleetops.vllm.build:
    state_dir: "{{ vllm_state_dir }}"
    release: "{{ vllm_patch_staged.release }}"
    kernels: "{{ vllm_kernels_lacking }}"
    share: "{{ vllm_kernels_shared | default(vllm_kernels_lacking if ansible_play_batch | length > 1 else []) }}"
    attempts: "{{ vllm_kernels_attempts | default(omit) }}"
  vars:
    vllm_kernels_lacking: "{{ vllm_patch_staged.kernels | rejectattr('built') | map(attribute='key') | list }}"
  when: "'build' in vllm_patch_staged.todo and not ansible_check_mode"
  register: vllm_kernels_result
