---
argument_specs:
  main:
    short_description: Leave a node serving a verified release, or as it was
    description: >-
      The whole way through, with the other roles and their variables, for the hosts of the play's batch at once.
      The deploy playbook adds canaries and batches.
    options: &options
      vllm_model:
        description: The model's folder on the node, or its name on a hub. Only an image can do without.
        type: str
      vllm_args:
        description: >-
          The server's flags, with dashes or underscores. True is a bare flag, false and null are left out, a list is
          several values, and a mapping is JSON.
        type: dict
        default: {}
      vllm_host:
        description: The address to listen on. One other than loopback needs a key.
        type: str
        default: 127.0.0.1
      vllm_port:
        description: The port to listen on.
        type: int
        default: 8000
      vllm_api_key:
        description: The key that clients must send. Changing it causes a rolling restart.
        type: raw
      vllm_secret_env:
        description: Secret variables for the server, such as C(HF_TOKEN). Like the key, they are in no release.
        type: raw
        default: {}
      vllm_allow_unauthenticated:
        description: Allow an address other than loopback without a key.
        type: bool
        default: false
      vllm_service_manager:
        description: >-
          C(systemd), or C(process) for a detached process group. C(auto) takes what the node has.
          The bake playbook sets C(baked).
        type: str
        choices: [auto, systemd, process, baked]
        default: auto
      vllm_service_name:
        description: The systemd unit's name.
        type: str
        default: vllm
      vllm_user:
        description: >-
          The server's account, created as a system account if need be. The default is C(vllm) under systemd, and
          otherwise the account that deploys.
        type: str
      vllm_stop_timeout:
        description: Seconds between SIGTERM and SIGKILL.
        type: int
        default: 30
      vllm_drain_timeout:
        description: Seconds to wait for running and waiting requests before the stop.
        type: float
        default: 120
      vllm_rehearsal_timeout:
        description: Seconds that each child process of a rehearsal, or each self-test, may take.
        type: float
        default: 600
      vllm_rehearse_only:
        description: Stop after the rehearsal.
        type: bool
        default: false
      vllm_force_restart:
        description: Restart nodes that run the release already.
        type: bool
        default: false
      vllm_label:
        description: This deploy's name across the fleet. The default is the time in UTC.
        type: raw
      vllm_batch_size:
        description: How many nodes restart at once after the canaries, or a percentage. The first host's value counts.
        type: raw
        default: 1
      vllm_failure_budget:
        description: How many nodes may fail before the rollout halts, or a percentage. The first host's value counts.
        type: raw
        default: 0
      vllm_before_drain_tasks:
        description: The absolute path of a task file that takes the node out of a load balancer.
        type: str
      vllm_after_verify_tasks:
        description: The absolute path of a task file that puts it back, after a deploy or a rollback is verified.
        type: str
      vllm_rollback_to:
        description: The label of the deploy to which the rollback playbook returns. By default it undoes the latest.
        type: raw
      vllm_fail_on_drift:
        description: Let the status playbook fail where managed files have drifted. It shows them either way.
        type: bool
        default: true
      vllm_legacy_stop:
        description: At first contact, the shell command that stops a hand-started server.
        type: str
      vllm_legacy_start:
        description: >-
          The shell command that starts that server again, if the first deploy fails or is rolled back.
          It finds C(vllm_api_key) in C($FLEETOPS_VLLM_API_KEY).
        type: str
      vllm_legacy_port:
        description: That server's port, if it is not C(vllm_port).
        type: int
  stage:
    short_description: The deploy playbook's first play
    options: *options
  stage_earlier:
    short_description: The rollback playbook's first play
    options: *options
