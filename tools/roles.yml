---
# Every role variable, once. `python -m tools.generate` writes the roles' specs and defaults, and the reference, from it.
# `also` lists the other roles whose variables a role reads, or single variables.
# A variable has a description and a type, and may have a default, min and max, choices, and `secret`.
# plugins/plugin_utils/_inputs/declared.py has the types.

vllm_probe:
  short_description: Find a node's GPUs, toolchains and vLLM installs, and refuse a node that is not ready
  description: >-
    The facts are left in C(vllm_probe.node), as M(fleetops.vllm.node_info) describes them. It changes nothing, except
    that it makes the environment of C(vllm_runtime) if the node lacks that.
  options:
    vllm_python:
      description: The service's interpreter. The default is the first C(python3) on the service's C(PATH).
      type: str
    vllm_runtime:
      description: >-
        C({lock: FILE}) installs that lock for C(vllm_python), optionally from C(index), one URL or several.
        C({image: NAME}) runs that image, optionally with C(engine) and C(options). Each implies C(vllm_install=beside).
      type: dict
    vllm_registry_login:
      description: C(username) and C(password) for the image's registry. Without it, a node's engine uses its own login.
      type: dict
      secret: true
    vllm_env:
      description: >-
        The service's environment, above the platform's and the packs' defaults. Nothing else is inherited. A token or
        a login in it is treated like one in C(vllm_secret_env). A mapping, or a list of C(name) and C(value).
      type: raw
      default: {}
    vllm_command:
      description: >-
        The server's command line, as text or as a list of words, in place of C(vllm_model) and C(vllm_args).
        It may be a C(docker run) line. No shell runs it.
      type: raw
    vllm_state_dir:
      description: The folder on the node for the server's releases, logs and history.
      type: str
      default: /var/lib/vllm-fleet
    vllm_preflight:
      description: Refuse a node without vLLM, enough healthy GPUs, a complete model or room on its disk.
      type: bool
      default: true

vllm_patch:
  short_description: Apply packs to a node's vLLM, all or nothing
  description: It builds nothing and restarts nothing.
  also: [vllm_probe, vllm_kernels, vllm_model]
  options:
    vllm_packs:
      description: >-
        The packs, in order. Each is a shipped pack's name, a folder's path, or a mapping with C(name) or C(path),
        and C(payload). To take all packs off a node, give an empty list.
      type: list
    vllm_payload_ref:
      description: For a deploy, a branch, tag or commit in place of the C(ref) of the git payloads.
      type: str
    vllm_payload_commits:
      description: >-
        For a deploy, the C(payloads) that an earlier run published. Each git payload must be listed there, and is
        taken at that commit wherever its ref has moved.
      type: list
    vllm_roots:
      description: C(all) changes every distinct install, C(active) only the one that the service imports.
      type: str
      choices: [all, active]
      default: all
    vllm_install:
      description: >-
        Where a deploy puts the packs' changes. C(in_place) is the vendor's install. C(beside) is the state folder, and
        the vendor's install is only read.
      type: str
      choices: [in_place, beside]
      default: in_place
    vllm_overwrite_edits:
      description: Replace managed files that were edited by hand. A copy of each is kept in the state folder.
      type: bool
      default: false
    vllm_keep_releases:
      description: How many releases the node keeps for rollbacks. The one before the latest always stays.
      type: int
      min: 0
      default: 5
    vllm_originals:
      description: >-
        For a node that a script has patched already, a folder or archive on the controller with the package as the
        vendor shipped it, or a list of them.
      type: raw
    vllm_trust_modified:
      description: Let the pin playbook pin files that were changed after they were installed.
      type: bool
      default: false

vllm_kernels:
  short_description: Build the packs' kernels, each once for the whole fleet
  description: >-
    Fills each node's kernel cache for C(vllm_packs), so that a later deploy compiles nothing.
    It changes no installed file.
  options:
    vllm_toolchain:
      description: C(host), C(nvcc) or C(corex). The default follows the node's platform.
      type: str
    vllm_kernel_arch:
      description: >-
        The GPU architectures to build for, such as C(ivcore10) or C(sm_90), as a list or a string.
        The default is those of the node's GPUs.
      type: raw
    vllm_build_jobs:
      description: The most compilers to run at once. Cores and free memory cap it too.
      type: int
      min: 0

vllm_server:
  short_description: Leave a node serving a verified release, or as it was
  description: >-
    It does what the deploy playbook does, and reads the other roles' variables too. For the batch size, the budget,
    C(vllm_min_available) and C(vllm_on_failure), the first host's value counts. In a play with C(serial), they see
    only that batch.
  also: [vllm_probe, vllm_patch, vllm_kernels, vllm_health]
  options:
    vllm_model:
      description: The model's folder on the node, or its name on a hub. It may be left out for an image.
      type: str
    vllm_model_source:
      description: >-
        Where the deploy gets the model, in place of C(vllm_model): C({hub: NAME, revision: R}), C({controller: PATH}) or
        C({host: NAME, path: PATH}). Each takes C(include) and C(exclude), which are lists of patterns of files.
      type: dict
    vllm_model_bandwidth:
      description: The most MiB a second at which each sender sends the model. 0 is no limit.
      type: float
      min: 0
      default: 0
    vllm_model_peers:
      description: Let nodes pass the model on to each other with rsync, unencrypted.
      type: bool
      default: false
    vllm_model_peer_address:
      description: The node's address for that. The default is C(vllm_address).
      type: str
    vllm_model_peer_port:
      description: The node's port for that. 0 is any free one.
      type: int
      min: 0
      max: 65535
      default: 0
    vllm_args:
      description: >-
        The server's flags, with dashes or underscores. True turns a switch on and false turns it off, null is left
        out, a list is several values, and a mapping is JSON.
      type: dict
      default: {}
    vllm_host:
      description: The address to listen on. One other than loopback needs a key.
      type: str
      default: 127.0.0.1
    vllm_port:
      description: The port to listen on.
      type: int
      min: 1
      max: 65535
      default: 8000
    vllm_address:
      description: >-
        The address at which other machines reach this one: a router, and the other ranks of its replica. The default is
        C(ansible_host). Set it in the inventory.
      type: str
    vllm_replica:
      description: Hosts with the same value form one server, whose head is the first of them. Set it in the inventory.
      type: str
    vllm_replica_port:
      description: The head's port at which a replica's ranks meet. It takes the next one too.
      type: int
      min: 1
      max: 65534
      default: 29501
    vllm_router_host:
      description: The inventory host that runs this server's router. Rollouts then take the server out and put it back.
      type: str
    vllm_api_key:
      description: The key that clients must send, or a list of keys. A change restarts nothing.
      type: raw
      secret: true
    vllm_secret_env:
      description: Secret variables for the server, such as C(HF_TOKEN). Like the key, they are in no release.
      type: dict
      secret: true
      default: {}
    vllm_allow_unauthenticated:
      description: Allow an address other than loopback without a key, and taking the key from a server that has one.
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
      type: name
      default: vllm
    vllm_user:
      description: >-
        The server's account, created as a system account if need be. The default is C(vllm) under systemd, and
        otherwise the account that deploys.
      type: name
    vllm_stop_timeout:
      description: Seconds between SIGTERM and SIGKILL.
      type: int
      min: 0
      default: 30
    vllm_hang_timeout:
      description: >-
        Seconds after which the node restarts a server that has requests and makes no progress. It must be longer than
        the longest prefill. C(0) never does.
      type: int
      min: 0
      default: 0
    vllm_load:
      description: >-
        The load that a new release must survive. True sends prompts near C(max_model_len). A mapping sets
        C(prompt_tokens), C(max_tokens), C(concurrency), C(requests), C(timeout) or a C(file) of requests.
      type: raw
      default: false
    vllm_drain_timeout:
      description: >-
        Seconds that requests in progress may take before the stop cuts them. The default is the
        C(vllm_router_request_timeout) of the server's router, or else 1800.
      type: float
      min: 0
    vllm_rehearsal_timeout:
      description: Seconds that each child process of a rehearsal, or each self-test, may take.
      type: float
      min: 0
      default: 600
    vllm_rehearse_only:
      description: End after the rehearsal, and stop no server.
      type: bool
      default: false
    vllm_force_restart:
      description: Restart nodes that run the release already, and replace a server even if the node cannot revert to it.
      type: bool
      default: false
    vllm_label:
      description: This deploy's name across the fleet. The default is the time in UTC.
      type: str
    vllm_reason:
      description: Why this run is made, for the history and the status.
      type: str
    vllm_start_stopped:
      description: Deploy to stopped servers too, and start them.
      type: bool
      default: false
    vllm_batch_size:
      description: How many nodes restart at once after the canaries, or a percentage.
      type: share
      min: 1
      default: 1
    vllm_failure_budget:
      description: How many nodes may fail before the rollout halts, or a percentage.
      type: share
      min: 0
      default: 0
    vllm_on_failure:
      description: >-
        Once the budget is spent, C(halt) leaves the nodes that took the deploy as they are, and C(undo) takes it back
        on them too.
      type: str
      choices: [halt, undo]
      default: halt
    vllm_min_available:
      description: >-
        How many of the run's nodes must keep serving, or a percentage, which is rounded up. Batches shrink to fit, and
        a step that cannot is refused.
      type: share
      min: 0
      default: 0
    vllm_soak_seconds:
      description: How long a deploy's canary must stay well in service before the rollout goes on.
      type: float
      min: 0
      default: 0
    vllm_before_drain_tasks:
      description: The absolute path of a task file that takes the node out of a load balancer.
      type: str
    vllm_after_verify_tasks:
      description: The absolute path of a task file that puts it back, once a release is verified.
      type: str
    vllm_rollback_to:
      description: The label of the deploy to which the rollback playbook returns. By default it undoes the latest.
      type: str
    vllm_fail_on_drift:
      description: Let the status playbook fail where managed files have drifted. It shows them either way.
      type: bool
      default: true
    vllm_log_lines:
      description: How many lines the logs playbook shows of each node.
      type: int
      min: 1
      default: 100
    vllm_prometheus_file:
      description: A C(.json) file on the controller, in which the playbooks list the servers for Prometheus's file discovery.
      type: str
    vllm_prometheus_address:
      description: Where Prometheus reaches the node, as C(HOST) or C(HOST:PORT). The default is the server's own address.
      type: str
    vllm_prometheus_labels:
      description: Further labels for the server's metrics.
      type: dict
      default: {}
    vllm_export_dir:
      description: The folder on the controller in which the export playbook makes a folder for each host's release.
      type: str
      default: exports
    vllm_export_release:
      description: The label or id of the release to export. The default is the node's last good one.
      type: str
    vllm_export_image:
      description: The exported Dockerfile's base image, by default that of C(vllm_runtime) or the build argument C(BASE).
      type: str
    vllm_upgrade_to:
      description: >-
        For the upgrade_check playbook, a version of vLLM in quotes (for x86-64), or the path of a wheel, a lock or a site-packages
        folder on the controller. A list can add other packages, as C(NAME==VERSION). C({image: NAME}) is read with the
        controller's Docker or Podman.
      type: raw
    vllm_write_pins:
      description: Let the upgrade_check playbook add the new pins to your packs.
      type: bool
      default: false
    vllm_variants:
      description: >-
        For the compare playbook, names mapped to what each changes in the inventory's release. C(args) and C(env) are
        merged, C(packs) replaces the list, and C(add_packs) extends it.
      type: dict
      default: {}
    vllm_compare_rounds:
      description: How often the compare playbook starts and measures each variant.
      type: int
      min: 2
      max: 20
      default: 3
    vllm_compare_silence:
      description: Seconds without a call from the compare playbook, after which the node returns to its release by itself.
      type: float
      min: 0
      default: 60
    vllm_compare_dir:
      description: The folder on the controller for the compare playbook's JSON and HTML.
      type: str
      default: comparisons
    vllm_legacy_stop:
      description: For the first deploy, the shell command that stops a hand-started server.
      type: str
    vllm_legacy_start:
      description: >-
        The shell command that starts that server again, if the first deploy fails or is rolled back.
        It finds C(vllm_api_key) in C($FLEETOPS_VLLM_API_KEY).
      type: str
    vllm_legacy_port:
      description: That server's port, if it is not C(vllm_port).
      type: int
      min: 1
      max: 65535

vllm_health:
  short_description: Prove that a deployed server answers correctly, from its release
  description: Changes nothing. It sends C(vllm_api_key) if that is set, and otherwise the key that the node holds.
  also: [vllm_state_dir, vllm_api_key, vllm_secret_env]
  options:
    vllm_checks:
      description: >-
        Shipped checks' names, and checks of your own. C(default) stands for the set that suits any model.
        C(-NAME) takes one out.
      type: names
      default: [default]
    vllm_forbid_log:
      description: Texts that must not be in the server's log, beyond the collection's and the packs' own.
      type: lines
      default: []
    vllm_require_log:
      description: Texts that must be in the server's log, beyond the packs' own.
      type: lines
      default: []
    vllm_allow_log:
      description: A line of the log that has one of these texts is never forbidden.
      type: lines
      default: []
    vllm_ready_timeout:
      description: Seconds that the server may take to load. A process that dies fails at once.
      type: float
      min: 0
      default: 1800
    vllm_request_timeout:
      description: >-
        Seconds that each request of a check may take. A server that takes longer for C(/health) counts as not
        answering, and a deploy restarts it.
      type: float
      min: 0
      default: 120
    vllm_agreement:
      description: >-
        Compare a new release's log-probabilities with the last good release's, and with its own. C(true), C(false),
        or C(serial) for a server that survives only one prefill at a time.
      type: switch
      choices: [true, false, serial]
      default: true
    vllm_agreement_limit:
      description: The largest difference that passes. The default follows the dtype and the last good release's noise.
      type: float
      min: 0
    vllm_reference:
      description: >-
        A file of trusted answers on the controller, which every new release must match. The C(record) playbook writes it.
      type: str
    vllm_record_from:
      description: >-
        For C(record), an OpenAI-compatible address to ask in place of a node, or a mapping with its C(url), C(model) and
        C(key).
      type: raw
      secret: true
    vllm_expect_change:
      description: This deploy is meant to change the answers. Report the difference, and do not fail on it.
      type: bool
      default: false
    vllm_min_tokens_per_second:
      description: Fail a new release that decodes more slowly than this.
      type: float
      min: 0
      default: 0
    vllm_max_slowdown:
      description: >-
        Fail a new release that decodes more slowly than the last good one by more than this percentage. 100 allows any
        speed. By default, one with the same model and flags fails if it is five times as slow.
      type: float
      min: 0

vllm_router:
  short_description: Run HAProxy under systemd, as one endpoint for the servers that name this host
  description: >-
    Its members are the inventory's hosts whose C(vllm_router_host) is this host, and its keys are their C(vllm_api_key).
    Set these variables in the inventory, for the router's host. The task files C(take_out) and C(put_back) run for a
    server's host.
  options:
    vllm_router_state:
      description: C(absent) stops the router, and deletes its unit and its state folder.
      type: str
      choices: [present, absent]
      default: present
    vllm_router_listen:
      description: The IPv4 address to listen on. One other than loopback needs a key.
      type: str
      default: 127.0.0.1
    vllm_router_port:
      description: The port that clients use.
      type: int
      min: 1
      max: 65535
      default: 8080
    vllm_router_allow_unauthenticated:
      description: Allow an address other than loopback without a key.
      type: bool
      default: false
    vllm_router_policy:
      description: >-
        How a request's server is chosen. C(consistent_hash) keeps a conversation on one server, for its prefix cache.
        So does C(cache_aware), unless that server is far busier than another.
      type: str
      choices: [round_robin, random, power_of_two, cache_aware, consistent_hash]
      default: round_robin
    vllm_router_metrics_listen:
      description: The IPv4 address of the router's Prometheus metrics, which ask for no key.
      type: str
      default: 127.0.0.1
    vllm_router_metrics_port:
      description: The port of those metrics.
      type: int
      min: 1
      max: 65535
      default: 29000
    vllm_router_request_timeout:
      description: Seconds that a request may wait for a server to come up, and then for each part of its answer.
      type: int
      min: 1
      max: 86400
      default: 1800
    vllm_router_stop_timeout:
      description: Seconds that running requests get when the router is stopped. A change only reloads it.
      type: int
      min: 1
      default: 30
    vllm_router_member_timeout:
      description: Seconds that a run waits for the router to take a server.
      type: float
      min: 0
      default: 60
    vllm_router_certificate:
      description: A PEM file on the controller, with the router's certificate and its chain. With it, clients use TLS.
      type: str
    vllm_router_private_key:
      description: A PEM file on the controller, with that certificate's key. It may be encrypted with Ansible Vault.
      type: str
    vllm_router_service_name:
      description: The name of the systemd unit.
      type: str
      default: vllm-router
    vllm_router_state_dir:
      description: The folder for the router's configuration, keys and members. Nothing else may be in it.
      type: str
      default: /var/lib/vllm-router
