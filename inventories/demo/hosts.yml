---
gpu-nodes:
  hosts:
    demo:
      ansible_connection: local
