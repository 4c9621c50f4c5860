---
ansible_user: deployer
ansible_become: true

vllm_env:
  PYTHONPATH: /opt/stand-in
  FAKE_FAULTS: stubborn_worker
vllm_roots: active
vllm_packs: []
vllm_args: {}
vllm_stop_timeout: 1
