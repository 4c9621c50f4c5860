---
minor_changes:
  - >-
    ``vllm_command`` takes a model that follows a flag, the arguments of vLLM's image (``[--model, ...]``), and a
    container's ``command``, ``args`` and ``env``, such as the ``server.yml`` of an export.
  - "``vllm_env`` may be a list of ``name`` and ``value``."
  - A switch in ``vllm_args`` may be the text ``"true"`` or ``"false"``.
  - >-
    The unit starts after NVIDIA's fabric manager, and makes ``/dev/nvidia-uvm``. You can remove a drop-in of your own
    that did so. The next deploy updates the collection's drop-in, and restarts nothing for it.
bugfixes:
  - >-
    Flags are judged as the node's vLLM reads them, also if they are abbreviated, short, dotted or aliases. The
    preflight and the claims of servers on one machine follow ``device-ids``, and that vLLM's default share of memory.
  - The rehearsal compiles the chat template, and loads the TLS certificate and key as the server's account.
  - A GPU node whose vLLM needs Triton is refused if it has no C compiler or no ``Python.h``.
  - >-
    ``uds``, ``grpc``, ``headless``, ``api-server-count: 0`` and ``ssl-cert-reqs: 2`` are refused before the stop, since
    such a server could never be verified.
security_fixes:
  - >-
    Abbreviations of ``api-key``, ``hf-token``, ``host``, ``port`` and ``config`` are refused like the whole names, and
    so is a flag that holds a URL with a login. Move the value to the variable that the message names.
breaking_changes:
  - >-
    ``false`` for a flag that this vLLM lacks, or for a switch that it does not turn off, fails the rehearsal. It was a
    warning. Correct the name, or set the flag to ``null``.
  - A path in a flag that depends on the working folder is refused. Write the whole path.
  - >-
    Two flags that set the same thing are refused, such as ``compilation_config`` beside ``compilation_config.mode``,
    where vLLM dropped the former. Keep one, with all the keys.
  - >-
    A server with ``kv-transfer-config``, ``kv-events-config``, ``ec-transfer-config``, ``ec-events-config`` or
    ``weight-transfer-config`` spans machines. It loses ``VLLM_HOST_IP=127.0.0.1``, so the next deploy restarts it. If
    its peers are all on its machine, set that variable in ``vllm_env`` to keep the release.
  - >-
    On vLLM 0.35 and later, a server without ``gpu_memory_utilization`` claims all of its GPUs' memory, as vLLM does.
    Set that flag for each server that shares a GPU.
