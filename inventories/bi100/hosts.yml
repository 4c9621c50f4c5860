---
gpu-nodes:
  hosts: {}
  # List your nodes in place of the line above:
  #
  # hosts:
  #   gpu1.example.com:
  #   gpu2.example.com:
  #     bi100_gpus: 0,1,2,3
  #
  # Or two 4-GPU servers on one 8-GPU machine. Behind a balancer, it is then upgraded without an outage.
  #
  # hosts:
  #   gpu3-a: {ansible_host: gpu3.example.com, bi100_gpus: "0,1,2,3", vllm_port: 1111, vllm_install: beside,
  #            vllm_service_name: vllm-a, vllm_state_dir: /var/lib/vllm-a}
  #   gpu3-b: {ansible_host: gpu3.example.com, bi100_gpus: "4,5,6,7", vllm_port: 1112, vllm_install: beside,
  #            vllm_service_name: vllm-b, vllm_state_dir: /var/lib/vllm-b}
