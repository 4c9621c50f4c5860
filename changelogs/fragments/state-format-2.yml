---
minor_changes:
  - >-
    Releases are compared by value. The unit's text and the node's GPU groups are no part of one, so a deploy mends them
    without a restart.
breaking_changes:
  - >-
    The node's state has format 2. The first run that could change a node migrates it and replaces its launcher, and
    restarts nothing. An earlier collection then refuses that node, so upgrade every controller and AWX project together.
  - >-
    With ``vllm_rehearse_only``, ``remove`` now only says what it would do. Unset the variable to remove.
