---
gpu-nodes:
  hosts:
    node1:
      lab_engine: podman
    node2:
      lab_engine: docker
