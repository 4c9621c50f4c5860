---
- name: Stage the packs' files and kernels
  fleetops.vllm.stage:
    node: "{{ vllm_probe.node }}"
    env: "{{ vllm_env }}"
    command: "{{ vllm_command }}"
    state_dir: "{{ vllm_state_dir }}"
    packs: "{{ vllm_packs or [] }}"
    payload_ref: "{{ vllm_payload_ref }}"
    payload_commits: "{{ vllm_payload_commits }}"
    roots: "{{ vllm_roots }}"
    install: "{{ vllm_install }}"
    runtime: "{{ vllm_runtime }}"
    python: "{{ vllm_python | default(omit, true) }}"
    model: "{{ vllm_model }}"
    originals: "{{ vllm_originals }}"
    overwrite_edits: "{{ vllm_overwrite_edits }}"
    keep_releases: "{{ vllm_keep_releases }}"
    kernels:
      toolchain: "{{ vllm_toolchain }}"
      arch: "{{ vllm_kernel_arch }}"
      jobs: "{{ vllm_build_jobs }}"
  register: vllm_patch_staged
