---
# `make lab` writes the nodes' addresses and fresh keys to this folder.
lab_access: "{{ (inventory_dir ~ '/../../.local/lab/access') | realpath }}"

ansible_ssh_common_args: -F {{ (lab_access ~ '/ssh_config') | quote }}
# By address and not by name: another checkout's lab has a node1 too.
ansible_control_path: "%(directory)s/%%C"
ansible_python_interpreter: /usr/bin/python3

# Laid out like a BI-V100 node, but with a CPU and the host's compiler.
vllm_python: /usr/local/bin/python3
vllm_env:
  PYTHONPATH: /usr/local/corex/lib64/python3/dist-packages
  VLLM_CPU_KVCACHE_SPACE: "1"
  OMP_NUM_THREADS: "1"
vllm_toolchain: host
vllm_packs: [cpu_backend, honor_host, hot_path]

vllm_model: /models/SmolLM2-135M-Instruct
vllm_args:
  served_model_name: smollm2
  device: cpu
  dtype: float32
  max_model_len: 2048
  disable_frontend_multiprocessing: true
  guided_decoding_backend: lm-format-enforcer

# A node's only link is the lab's private bridge.
vllm_host: 0.0.0.0
vllm_api_key: "{{ lookup('ansible.builtin.file', lab_access ~ '/api_key') }}"

# For examples/haproxy.
haproxy_address: "{{ lab_hosts['gpu-nodes'].hosts[inventory_hostname].lab_address }}"
lab_hosts: "{{ lookup('ansible.builtin.file', lab_access ~ '/hosts.json') | from_json }}"
