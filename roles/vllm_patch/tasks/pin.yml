---
- name: Pin the node's original files
  fleetops.vllm.pin:
    packs: "{{ vllm_packs }}"
    python: "{{ vllm_probe.node.python.executable }}"
    image: "{{ vllm_probe_runtime.image | default(omit) }}"
    env: "{{ vllm_probe.env }}"
    roots: "{{ vllm_roots }}"
    model: "{{ vllm_model or vllm_probe.command.model | default(none) }}"
    originals: "{{ vllm_originals }}"
    trust_modified: "{{ vllm_trust_modified }}"
    state_dir: "{{ vllm_state_dir }}"
  register: vllm_patch_pinned
