---
breaking_changes:
  - >-
    The role ``vllm_router`` runs HAProxy 2.4 or later in place of vllm-router, and installs the distribution's package if the
    host has none. Run ``fleetops.vllm.router`` once before your next deploy, which is refused until then. It keeps the unit's
    name, the ports and which members are out. That one run refuses connections until vllm-router's requests have ended, for at
    most ``vllm_router_stop_timeout``.
  - >-
    ``vllm_router_python`` and ``vllm_router_runtime`` are gone. Delete them. On a host without a package mirror, install
    ``haproxy`` first.
  - >-
    The router passes on only vLLM's API. Send other routes, such as ``/sleep`` or ``/v1/load_lora_adapter``, to the servers.
    Its metrics have HAProxy's names, so change your dashboards. A body over 64 MiB gets a 413.
  - >-
    A rollback is refused if the latest deploy changed only keys, secrets or certificates. It used to undo the deploy before that one in
    silence. Give the ``vllm_rollback_to`` that the refusal names.
  - >-
    A rollback adds no key to a server that has one, since an older inventory may list a key that was removed. To add one, deploy.
major_changes:
  - >-
    A deploy adds and removes keys without restarting vLLM, on the servers and on their router. A server that an earlier version
    started is restarted for its first change of keys.
  - >-
    The router passes requests and streams on unchanged, and routes them by model, adapters included. The pack ``extra_fields``
    is no longer needed for it. While a model has no server, its requests wait.
  - >-
    The router speaks TLS with ``vllm_router_certificate`` and ``vllm_router_private_key``, and to servers that have it. No change
    to the router refuses a connection.
minor_changes:
  - The servers of one router may have different keys, and the router may use a port below 1024.
  - >-
    A stopped node may be switched off. ``deploy``, ``rollback``, ``restart``, ``stop``, ``status``, ``verify``, ``logs``
    and ``history`` pass over it, since ``stop`` tells the fleet's other nodes.
security_fixes:
  - >-
    A client without a key gets at most 64 KiB of the router's buffers. For that the router has a second unit, whose name ends in
    ``-core``.
  - A client's key can no longer add or remove the router's servers.
