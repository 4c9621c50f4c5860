---
- name: Probe the node
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe

- name: Apply the packs
  fleetops.vllm.patch:
    packs: "{{ vllm_packs }}"
    python: "{{ vllm_probe.node.python.executable }}"
    env: "{{ vllm_probe.env }}"
    roots: "{{ vllm_roots }}"
    originals: "{{ vllm_originals }}"
    overwrite_edits: "{{ vllm_overwrite_edits }}"
    keep_releases: "{{ vllm_keep_releases }}"
    state_dir: "{{ vllm_state_dir }}"
  register: vllm_patch_result
