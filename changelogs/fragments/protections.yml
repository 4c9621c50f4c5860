---
minor_changes:
  - "``vllm_packs`` may be left out of a deploy, unless the node's release has packs."
  - "``vllm_api_key`` takes a list of keys, also for the router."
  - A variable of the wrong type is reported in one line.
  - >-
    From its next start, a server that drains turns new requests away with 503, and fails ``/health``. One that hangs is
    not waited for. The report counts the requests that a stop has cut.
breaking_changes:
  - >-
    A drain waits as long as the router allows a request, which is 30 minutes by default. For the former limit, set
    ``vllm_drain_timeout`` to 120.
  - >-
    The role ``vllm_server`` rolls out like the deploy playbook, with a canary and then one node at a time. For larger
    steps, set ``vllm_batch_size``.
  - >-
    A deploy or a rollback without ``vllm_api_key`` is refused for a server that has a key. To take a key away, or to
    roll back to a hand-started server that had none, set ``vllm_allow_unauthenticated``, and for the router ``vllm_router_allow_unauthenticated``.
  - >-
    A variable whose name is a slip for one of the collection's, such as ``vllm_apikey``, is refused. Correct it, or give
    your own another name.
  - >-
    A server whose vendor's package was upgraded under it could not be started again, so a deploy no longer stops it.
    Set ``vllm_force_restart`` for that one deploy.
  - >-
    A first deploy refuses a ``vllm_state_dir`` that has files of yours under a name that the collection uses, such as
    ``logs``. Name another folder.
  - >-
    The router refuses a member on another machine that listens only on loopback. Set its ``vllm_host``, or for a tunnel
    its ``vllm_address``.
  - >-
    A new dtype or quantisation no longer excuses any difference in the answers, but only what is within the limit of the
    coarser one. For more, deploy once with ``vllm_expect_change``.
security_fixes:
  - >-
    A token or a URL with a login in ``vllm_env`` is treated as a secret, and is in no release. The node's users can
    read that secret until the next deploy, so replace it.
  - >-
    From its next start, a server of one machine keeps torch's store, Gloo and NCCL on loopback. To close them now, deploy
    with ``vllm_force_restart``. A release that holds another port beyond loopback fails. To allow one, name it in the
    flags or in ``vllm_env``, or set ``VLLM_HOST_IP`` to the node's address.
bugfixes:
  - At boot a server also waits for the file systems of its adapters, its flags' files and its caches.
  - A lower ``vllm_keep_releases`` takes effect without a new release.
  - "``remove`` leaves your own files in the state folder's ``logs`` and ``kernels``."
  - With a mistyped ``vllm_state_dir``, a run names the folder whose server has the port.
