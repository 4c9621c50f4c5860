---
gpu-nodes:
  hosts:
    node[1:3]:
