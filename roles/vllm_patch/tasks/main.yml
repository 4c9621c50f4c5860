---
- name: Probe the node
  ansible.builtin.import_role:
    name: fleetops.vllm.vllm_probe

- name: Refuse an image, whose files cannot be changed in place
  ansible.builtin.fail:
    msg: vllm_runtime names an image, and this role changes the node's own files. Use the deploy or export playbook.
  when: vllm_probe_runtime.image is defined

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
