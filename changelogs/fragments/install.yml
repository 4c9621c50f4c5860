---
minor_changes:
  - vLLM 0.36 is the current version. ``locks/runtimes`` has its lock, ``cpu_current`` supports it, and ``make demo VLLM=current`` serves it.
  - >-
    With ``vllm_install: beside`` or ``vllm_runtime``, an edit of any file in a view is drift. Move such an edit into a
    pack, or set ``vllm_overwrite_edits``, which keeps a copy.
breaking_changes:
  - >-
    Views hold copies in place of hard links to the vendor's files, so that a write to those changes no kept release. The
    next deploy converts a node's views and restarts nothing. Without reflinks, the state folder needs room for vLLM and
    the other patched packages once more. A deploy that lacks it is refused, so free that space first.
bugfixes:
  - >-
    ``vllm_runtime`` installs with pip 26.3 or later on the controller, on nodes with Python
    3.8 or 3.9, and from a controller that has no pip, as under uv or pipx.
  - An install from ``vllm_runtime.index`` leaves the running server 256 MiB of disk, as other installs do.
  - The installed collection has ``locks`` and ``inventories/demo``, which its pages name.
