---
# This machine, without root. `make demo` installs what these paths name.
demo_local: "{{ (inventory_dir ~ '/../../.local') | realpath }}"
demo_dir: "{{ lookup('ansible.builtin.env', 'DEMO_DIR') or demo_local ~ '/demo' }}"

ansible_become: false
ansible_remote_tmp: "{{ demo_dir }}/tmp"
ansible_python_interpreter: "{{ ansible_playbook_python }}"

vllm_service_manager: process
vllm_state_dir: "{{ demo_dir }}/state"
vllm_port: "{{ (lookup('ansible.builtin.env', 'DEMO_PORT') or 8000) | int }}"

vllm_python: "{{ demo_local }}/vendor/venv/bin/python"
vllm_env:
  PYTHONPATH: "{{ demo_dir }}/site"
  VLLM_CPU_KVCACHE_SPACE: "1"
# On the CPU, even if this machine has a GPU.
vllm_toolchain: host
vllm_packs: [cpu_backend, honor_host, hot_path]

vllm_model: "{{ demo_local }}/vendor/model"
vllm_args:
  served_model_name: smollm2
  device: cpu
  dtype: float32
  max_model_len: 2048
  disable_frontend_multiprocessing: true
  guided_decoding_backend: lm-format-enforcer
