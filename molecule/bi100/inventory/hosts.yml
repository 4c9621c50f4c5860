---
gpu-nodes:
  hosts:
    node1:
      lab_local: "{{ (inventory_dir ~ '/../../../.local') | realpath }}"
      ansible_ssh_common_args: -F {{ (lab_local ~ '/lab/access/ssh_config') | quote }}
      ansible_control_path: "%(directory)s/%%C"
      ansible_python_interpreter: /usr/bin/python3

      bi100_checkout: "{{ lab_local }}/bi100/checkout"
      vault_vllm_api_key: "{{ lookup('ansible.builtin.file', lab_local ~ '/lab/access/api_key') }}"
      vllm_model: /models/SmolLM2-135M-Instruct
      vllm_checks: [default]

      vllm_originals: "{{ lab_local }}/bi100/originals.tar"
      vllm_legacy_stop: /opt/node/stop
      vllm_legacy_start: /opt/node/start
