---
requires_ansible: ">=2.16.0"
plugin_routing:
  modules:
    release:
      tombstone:
        removal_version: 0.3.0
        warning_text: >-
          It took no lock against a second operator. Use the role fleetops.vllm.vllm_server, with
          vllm_before_drain_tasks and vllm_after_verify_tasks for steps of your own.
