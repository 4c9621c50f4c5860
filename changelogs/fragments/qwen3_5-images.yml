---
minor_changes:
  - >-
    The pack ``qwen3_5`` takes images in chats, with chunked prefill, prefix caching and tensor parallelism. It fetches a
    URL only from the hosts in ``FLEETOPS_QWEN3_5_IMAGE_HOSTS``, and opens no local file.
breaking_changes:
  - >-
    The pack ``qwen3_5`` loads the vision tower of a checkpoint that has an image processor's settings. That leaves less
    memory for the KV cache, and the rehearsal refuses such a checkpoint if the tower's weights are missing. To serve text
    only, as before, add ``limit-mm-per-prompt`` with the value ``image=0`` to ``vllm_args``.
