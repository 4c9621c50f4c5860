---
minor_changes:
  - >-
    ``vllm_command`` takes a ``docker run`` or ``podman run`` line, with its volumes, variables, port and GPUs. What
    cannot be kept is refused by name.
  - >-
    The first deploy of an image takes over from a container of vLLM that has the server's port, and starts that again
    if it fails or is rolled back.
