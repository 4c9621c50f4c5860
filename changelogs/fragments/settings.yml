---
removed_features:
  - >-
    The module ``release`` is gone, since it took no lock against a second operator. In place of a rollout of your own,
    use the role ``vllm_server``, and put your own steps in ``vllm_before_drain_tasks`` and ``vllm_after_verify_tasks``.
    The playbooks ``rollback`` and ``remove`` replace ``state=earlier`` and ``state=absent``.
breaking_changes:
  - >-
    Only the modules ``patch``, ``node_info``, ``health`` and ``status_info`` are for your own tasks. The others are
    internal, and their options have changed. Use the role or the playbook that calls each.
  - >-
    Manifests, pins, diffs, locks and files of requests are read as UTF-8, with or without a byte-order mark. UTF-16,
    in which PowerShell's ``>`` garbles text, is refused. Convert such a file with ``iconv -f UTF-16 -t UTF-8``.
minor_changes:
  - A variable that is out of its range is refused on the controller, together with all other wrong ones.
  - >-
    The collection's own code is compiled once, and kept in Ansible's home and in each state folder. That shortens every
    run.
