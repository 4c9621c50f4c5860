---
- name: Stage the packs' files and kernels
  fleetops.vllm.stage:
  register: vllm_patch_staged
