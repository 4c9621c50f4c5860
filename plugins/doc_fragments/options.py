# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  state_dir:
    description: The folder on the node that holds the originals, the releases and the journal.
    type: path
    default: /var/lib/vllm-fleet
"""

    PACKS = r"""
options:
  packs:
    description:
      - The packs to apply to the vendor's original files, in order. An empty list stands for the originals.
      - Each is a shipped pack's name, a folder's path on the controller, or a mapping with C(name) or C(path),
        and C(payload).
      - Packs are code that runs on the node with the task's privileges.
    type: list
    elements: raw
    required: true
  env:
    description: The interpreter's environment, for example E(PYTHONPATH).
    type: dict
    default: {}
  roots:
    description: V(all) changes every distinct install of a package, V(active) only the one that is imported.
    type: str
    choices: [all, active]
    default: all
  originals:
    description:
      - For a node that something else has patched, a folder or archive on the controller with the package as the
        vendor shipped it, or a list of them. What it lacks counts as originally absent.
      - It is verified against the pins, and ignored for roots that are managed already.
    type: raw
  archive:
    description: Set by the action plugin, to the files that it has transferred. Leave it unset.
    type: path
  sharing:
    description: Set by the action plugin, so that a shell script runs once for nodes of one kind. Leave it unset.
    type: dict
"""

    EDITS = r"""
options:
  overwrite_edits:
    description: Replace managed files that were edited by hand. A copy of each is kept under O(state_dir).
    type: bool
    default: false
"""

    RETENTION = r"""
options:
  keep_releases:
    description: How many releases the store keeps. Originals that are still needed are always kept.
    type: int
    default: 5
"""

    SECRETS = r"""
options:
  secrets:
    description:
      - C(api_key) is the key that clients must send, and C(env) a mapping of further secret variables.
      - They reach the server through a file that only its account can read, and are no part of a release.
    type: dict
"""

    PATIENCE = r"""
options:
  ready_timeout:
    description: Seconds that the server may take to load.
    type: float
    default: 1800
  request_timeout:
    description: Seconds that each request may take. A server that takes longer for C(/health) does not answer.
    type: float
    default: 120
"""

    INTERNAL = r"""
options: {}
notes:
  - Only the collection's own roles call this module. Its options and results may change in any release.
"""

    READ_ONLY = r"""
options: {}
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Changes nothing on the node.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: N/A
    details: Changes nothing on the node.
"""

    PREDICTS = r"""
options: {}
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Computes the true result in a temporary folder, and leaves nothing on the node.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: full
    details: Binaries and very large files are summarised.
"""

    ACTS = r"""
options: {}
attributes:
  check_mode:
    description: Can run in check mode.
    support: none
    details: M(fleetops.vllm.stage) predicts what a deploy would do.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
"""
