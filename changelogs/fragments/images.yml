---
major_changes:
  - >-
    ``vllm_runtime: {image: NAME}`` runs the server from a container image, with Docker or Podman. Packs, kernels,
    verification and rollback work as on the node's own install, and no image is built.
minor_changes:
  - >-
    ``pin`` and the role ``vllm_probe`` read the image of ``vllm_runtime``, and ``vllm_upgrade_to`` takes
    ``{image: NAME}``.
bugfixes:
  - Two servers of one run that name the same address in two ways, such as ``localhost``, are refused one port.
