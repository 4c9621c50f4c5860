---
argument_specs:
  main:
    short_description: Find a node's GPUs, toolchains and vLLM installs, and refuse a node that is not ready
    description: Changes nothing. The facts are left in C(vllm_probe.node), as M(fleetops.vllm.node_info) describes them.
    options:
      vllm_python:
        description: The service's interpreter. The default is the first C(python3) on the service's C(PATH).
        type: str
      vllm_env:
        description: The service's environment, above the platform's and the packs' defaults. Nothing else is inherited.
        type: dict
        default: {}
      vllm_state_dir:
        description: The folder on the node for the store, the releases and the journal.
        type: str
        default: /var/lib/vllm-fleet
      vllm_preflight:
        description: Refuse a node without vLLM, enough healthy GPUs, a complete model or room on its disk.
        type: bool
        default: true
