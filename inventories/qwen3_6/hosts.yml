---
gpu-nodes:
  hosts: {}
  # List your nodes in place of the line above:
  #
  # hosts:
  #   gpu1.example.com:
  #   gpu2.example.com:
  #     qwen3_6_gpus: 4,5,6,7
