---
ansible_user: deployer
ansible_become: true

vllm_runtime:
  image: localhost/vllm:stable
  engine: "{{ lab_engine }}"
vllm_python: python3
vllm_env: {}
vllm_packs: []
vllm_args: {}
vllm_stop_timeout: 2
