---
ancestor: null
releases:
  0.1.0:
    changes:
      release_summary: The first release.
    release_date: "2026-12-25"
  0.2.0:
    changes:
      release_summary: >-
        Rollouts watch the servers that they have started, and rollbacks end where the operator expects. Upgrading restarts
        only servers that list ``cpu_backend``, ``engine_fixes``, ``hot_path``, ``paged_attention_v2`` or ``qwen3_parsers``.
      minor_changes:
        - A step may change a file of the model, as ``model:FILE``. The model's folder is never written.
        - "``vllm_runtime`` makes the server's environment from a lock file, so that upgrading vLLM is a deploy."
        - With ``vllm_install=beside`` the patched packages live in the state folder, and the vendor's install is only read.
        - New variables ``vllm_soak_seconds``, ``vllm_min_available``, ``vllm_on_failure`` and ``vllm_log_lines``.
        - The ``logs`` playbook, the ``qwen3_5`` pack, and a JSON Schema for ``pack.yml``.
        - The pack ``hot_path`` has kernels for prefill attention, routed experts and the delta rule.
        - The pack ``cpu_current`` runs the stock vLLM 0.34 and 0.35 wheels on a CPU, as in ``make demo VLLM=current``.
        - The ``shell`` step runs your own script in isolation, and the pack ``bi100_script`` runs ``patch_ops.sh`` so.
        - A ``script`` takes ``args`` and ``env``, ``imports`` can leave a name out, and ``when`` limits a step to some versions.
        - >-
          ``inventories/bi100`` uses ``bi100_script`` and a shorter context, and leaves ``corex_moe_direct_routed.so`` off.
        - The default checks ``embedding`` and ``reranking``. Verify warns of other ports that the server holds.
        - The rehearsal runs under the unit's sandbox, finds the validators of any vLLM, and needs no GPU for an image.
        - The variable ``vllm_model_source`` brings a model from a hub, the controller or one host, also from node to node.
        - The variable ``vllm_command`` takes a server's command line as it is pasted.
        - Reports say what differs. ``status`` says whether each server answers, and lists the deploys.
        - The callback ``fleetops.vllm.progress`` shows a run without its plumbing.
        - AWX's project and image can have a credential. The controller no longer needs unidiff.
        - A ``copy`` takes several ``dest``. A diff that was made inside a package applies, and ``directory`` names its folder.
        - The ``export`` playbook writes a release as a plain archive with a Dockerfile.
        - The ``upgrade_check`` playbook says of each step whether it applies to another vLLM, and can write the new pins.
        - With ``vllm_prometheus_file``, runs list the servers for Prometheus. ``examples/prometheus`` has alert rules.
        - A diff may have 32 MiB, and a template 1 MiB. A plain process's log is rotated.
        - >-
          A new release's log-probabilities are compared with the last good one's and with its own, and it reverts if they
          differ. A deploy that is meant to change the answers needs ``vllm_expect_change``. ``vllm_agreement`` turns it off.
        - New variables ``vllm_load`` and ``vllm_hang_timeout``, and the ``compare`` playbook.
        - A machine can run several servers. A clash of ports, GPUs, units or state folders is refused up front.
        - Hosts with the same ``vllm_replica`` form one server, which is deployed, verified and reverted as one.
        - >-
          The role ``vllm_router`` and the playbook ``router`` run vllm-router, which rollouts keep up to date. On vLLM 0.6.3 the
          servers need the new pack ``extra_fields``.
        - Checks can be commands. New variables ``vllm_require_log`` and ``vllm_allow_log``, and the pack key ``require_log``.
      bugfixes:
        - When ``PYTHONPATH`` moves to another install, the old one is restored and forgotten.
        - After an adoption, ``remove`` also takes the empty folders of a package that the script had made.
        - New checks verify the running server again, and restart nothing. A server that only embeds can be deployed.
        - A client's text in the log is no evidence. ``is_garbage`` finds a loop anywhere, and accepts tables.
        - A server that dies or restarts during a rollout reverts. ``status`` fails for one that does not answer.
        - >-
          From its next start, a server with a key asks for it on ``/invocations``, ``/tokenize`` and every other route but
          those that only report. Verify fails for a server that can run its model without the key.
        - >-
          ``false`` in ``vllm_args`` turns off a switch that vLLM would turn on, and dotted and short flags arrive whole.
          Ray and ``nnodes`` no longer get a loopback address. A server that had such a setting ignored gets a new release.
        - Data parallelism and ``nnodes`` count towards the GPUs that a node needs.
        - Each configuration has its own canary, and nodes that are down go first.
        - A rollback depends on no label, controller's clock or release id, and repeating one that failed finishes it.
        - An optional kernel that does not load replaces no file. Reports and ``status`` keep saying why it was left out.
        - A node that a script has patched gets one short message, which names ``vllm_originals``.
        - A binary that ``SHA256SUMS`` does not list gives no warning if another step copies it.
        - A ``script`` step writes nothing on the node, the model's folder included, and has no network.
        - The pack ``bi100_qwen36`` warns if ``patch_ops.sh`` is not the revision that it follows.
        - A second run is told who holds a node. A lost connection is tried again.
        - A node reverts with the secrets that it was verified with, also on a full disk.
        - A node whose hook fails is reported as ``failed``, with the release that it serves.
        - A vendor's unit, a damaged store, a read-only folder and a missing interpreter are found before the stop.
        - A node is judged by the GPUs that its server uses, also with NVIDIA's driver 470. AMD GPUs are found.
        - A model is known by its content, so a fine-tune, tokenizer, template or LoRA adapter at the same path is a new release.
        - The preflight judges only the weights that vLLM's loader would open, and also LoRA adapters.
        - Secrets that have several lines, or that a log quotes, are blanked.
      removed_features:
        - >-
          The filters ``rollout_plan``, ``rollout_advance``, ``rollback_time`` and ``fleet_report``, which served only the
          collection's own playbooks.
    release_date: "2026-12-25"
