---
gpu-nodes:
  hosts:
    node1:
