---
# The other roles that the play has imported supply the rest of the release.
- name: Stage the release
  fleetops.vllm.stage:
    node: "{{ vllm_probe.node }}"
    env: "{{ vllm_env }}"
    state_dir: "{{ vllm_state_dir }}"
    packs: "{{ vllm_packs }}"
    payload_ref: "{{ vllm_payload_ref }}"
    payload_commits: "{{ vllm_payload_commits }}"
    roots: "{{ vllm_roots }}"
    originals: "{{ vllm_originals }}"
    overwrite_edits: "{{ vllm_overwrite_edits }}"
    keep_releases: "{{ vllm_keep_releases }}"
    kernels: "{{ vllm_kernels_inputs }}"
    server: "{{ vllm_server_inputs if vllm_patch_serves | default(false) else omit }}"
    secrets: "{{ vllm_server_secrets if vllm_patch_serves | default(false) else omit }}"
    legacy: "{{ vllm_server_legacy if vllm_patch_serves | default(false) else omit }}"
    force: "{{ vllm_force_restart | default(omit) }}"
    checks: "{{ vllm_checks | default(omit) }}"
    forbid_log: "{{ vllm_forbid_log | default(omit) }}"
  register: vllm_patch_staged
