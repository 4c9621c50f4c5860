---
security_fixes:
  - >-
    A secret in ``vllm_legacy_start`` or ``vllm_legacy_stop`` is refused on the controller. Before, the node's system
    log had it by the time of the refusal.
