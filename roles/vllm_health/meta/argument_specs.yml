---
argument_specs:
  main:
    short_description: Prove that a deployed server answers correctly, from its release
    description: Changes nothing. It sends C(vllm_api_key) if that is set, and otherwise the key that the node holds.
    options:
      vllm_checks:
        description: >-
          Shipped checks' names, and checks of your own. C(default) stands for the set that suits any model.
          The packs' checks always run too.
        type: list
        elements: raw
        default: [default]
      vllm_forbid_log:
        description: Texts that must not be in the server's log, beyond the collection's and the packs' own.
        type: list
        elements: str
        default: []
      vllm_ready_timeout:
        description: Seconds that the server may take to load. A process that dies fails at once.
        type: float
        default: 1800
      vllm_request_timeout:
        description: Seconds that each request of a check may take.
        type: float
        default: 120
      vllm_min_tokens_per_second:
        description: Fail a new release that decodes more slowly than this.
        type: float
        default: 0
      vllm_max_slowdown:
        description: Fail a new release that decodes more slowly than the last good one by more than this percentage.
        type: float
        default: 100
