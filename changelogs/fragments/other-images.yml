---
minor_changes:
  - While an image's registry does not answer, each server keeps the image that it has under that name, and the run warns.
    Other changes deploy as usual.
  - A server in an image gets ``/dev/infiniband`` if it spans machines, and a ``/tmp`` if its root is read-only.
  - Without ``vllm_python``, an image's Python is that of its entrypoint, if that is a Python or a virtual environment's ``vllm``.
  - A cache that an image names is not used if it is empty and would not outlast the container. The server's home is.
bugfixes:
  - A container that was started by hand with ``-p`` is drained before it is stopped.
  - These are refused before the stop - a container that a unit of your own runs, a container that other machines reach
    while ``vllm_host`` is only the default, a pasted line whose image's entrypoint does more than start vLLM, and a hub's
    token file that the server's account cannot read.
  - An image with another vendor's devices in ``options`` may use several GPUs.
  - The model is read-only also within a volume of yours.
  - The ``image`` playbook needs none of the devices that ``options`` names, and an export builds on an image with a ``USER``.
security_fixes:
  - A public image is read without ``vllm_registry_login``, and ``upgrade_check`` sends that login only to the registry of
    the server's own image.
