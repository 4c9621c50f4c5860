---
vllm_kernels_inputs:
  toolchain: "{{ vllm_toolchain }}"
  arch: "{{ vllm_kernel_arch }}"
  jobs: "{{ vllm_build_jobs }}"
