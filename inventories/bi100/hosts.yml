---
gpu-nodes:
  hosts: {}
  # List your nodes in place of the line above:
  #
  # hosts:
  #   gpu1.example.com:
  #   gpu2.example.com:
  #     bi100_gpus: 0,1,2,3
