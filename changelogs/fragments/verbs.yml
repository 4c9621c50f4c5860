---
major_changes:
  - >-
    The playbook ``stop`` drains a server and keeps it down across reboots and deploys, ``start`` brings it back verified, and
    ``restart`` restarts in turns. ``history`` shows who did what, and how it ended. Each has an AWX template.
minor_changes:
  - A deploy ends with the address and the name of the model to call. The results have them as ``url`` and ``model``.
  - A drain says every 10 seconds how many requests are left.
  - A rollout's calls grow in proportion to the fleet. A long one keeps a connection open to each server that it has started.
  - The lines of ``vllm_load`` no longer reach a node's system log.
breaking_changes:
  - >-
    A failure is printed once, in the run's result, and the task that fails only points there. A ``rescue`` around the role
    ``vllm_server`` that read the cause from ``ansible_failed_result.msg`` finds it in
    ``vllm_server_report.data.nodes[inventory_hostname].failure``.
  - >-
    ``vllm_outcome.healed`` is gone. After a revert, ``vllm_outcome.result`` is ``rolled back``, and ``vllm_outcome.release`` is the
    release that the node serves.
