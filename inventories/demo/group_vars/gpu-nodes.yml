---
# This machine, without root. `make demo` installs what these paths name.
demo_local: "{{ (inventory_dir ~ '/../../.local') | realpath }}"
demo_dir: "{{ lookup('ansible.builtin.env', 'DEMO_DIR') or demo_local ~ '/demo' }}"

ansible_become: false
ansible_remote_tmp: "{{ demo_dir }}/tmp"
ansible_python_interpreter: "{{ ansible_playbook_python }}"

vllm_service_manager: process
vllm_state_dir: "{{ demo_chosen.folder }}/state"
vllm_port: "{{ (lookup('ansible.builtin.env', 'DEMO_PORT') or 8000) | int }}"
vllm_model: "{{ demo_local }}/vendor/model"
# On the CPU, even if this machine has a GPU.
vllm_toolchain: host
# The demo patches its own copy of vLLM, and no other.
vllm_roots: active

vllm_python: "{{ demo_chosen.python }}"
# A server gets nothing of the shell's environment by itself. On a busy machine, torch's threads mostly spin.
demo_threads: "{{ lookup('ansible.builtin.env', 'OMP_NUM_THREADS') }}"
vllm_env: "{{ demo_chosen.env | combine({'OMP_NUM_THREADS': demo_threads | string} if demo_threads else {}) }}"
vllm_packs: "{{ demo_chosen.packs }}"
vllm_args: "{{ demo_chosen.args }}"

demo_chosen: "{{ demo_current if lookup('ansible.builtin.env', 'VLLM') == 'current' else demo_0_6_3 }}"

demo_0_6_3:
  folder: "{{ demo_dir }}"
  python: "{{ demo_local }}/vendor/venv/bin/python"
  env:
    PYTHONPATH: "{{ demo_dir }}/site"
    VLLM_CPU_KVCACHE_SPACE: "1"
  packs: [cpu_backend, honor_host, hot_path]
  args:
    served_model_name: smollm2
    device: cpu
    dtype: float32
    max_model_len: 2048
    disable_frontend_multiprocessing: true
    guided_decoding_backend: lm-format-enforcer

demo_current:
  folder: "{{ demo_dir }}/current"
  python: "{{ demo_local }}/runtimes/0.36/bin/python"
  env:
    PYTHONPATH: "{{ demo_dir }}/current/site"
    OMP_NUM_THREADS: "1"  # more threads gain nothing on so small a model, and stall on a busy machine
  packs: [cpu_current]
  args:
    served_model_name: smollm2
    dtype: float32
    max_model_len: 2048
    enforce_eager: true
    kv_cache_memory_bytes: 268435456
    compilation_config: {custom_ops: [none]}
