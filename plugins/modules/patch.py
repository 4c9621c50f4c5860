#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: patch
short_description: Apply packs to installed Python packages, all or nothing
version_added: 0.1.0
description:
  - Makes every install of the packages equal to the vendor's original files with the packs' steps applied.
    A revised, reordered or removed pack is therefore undone, and an empty list restores the originals.
  - Checks the pins before it writes, and commits all roots in one transaction that survives a kill or a full disk.
  - Checks package versions but not the platform. Imports, builds and restarts nothing.
  - Refuses a root that a service of C(fleetops.vllm.deploy) owns.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.packs
  - fleetops.vllm.options.edits
  - fleetops.vllm.options.retention
  - fleetops.vllm.options.predicts
options:
  python:
    description: The interpreter whose packages are patched. The default is the one that runs this module.
    type: path
"""

EXAMPLES = r"""
- name: Apply a hotfix on top of a shipped pack
  fleetops.vllm.patch:
    packs:
      - honor_host
      - /srv/packs/hotfix
    python: /usr/bin/python3
    env:
      PYTHONPATH: /usr/local/corex/lib64/python3/dist-packages

- name: Restore the vendor's files
  fleetops.vllm.patch:
    packs: []
    python: /usr/bin/python3
    env:
      PYTHONPATH: /usr/local/corex/lib64/python3/dist-packages
"""

RETURN = r"""
release:
  description: A hash of the resulting files.
  returned: success
  type: str
roots:
  description: The real path of each root that differs from the vendor's.
  returned: success
  type: list
  elements: str
changes:
  description: Each file that was changed, as C(path) and C(action), which is V(create), V(replace) or V(delete).
  returned: success
  type: list
  elements: dict
drift:
  description:
    - Managed files that something else had changed, as C(path) and C(kind).
    - The kinds are V(reinstalled), V(upgraded), V(edited) and V(deleted).
  returned: success
  type: list
  elements: dict
kept:
  description: The copies of hand-edited files that O(overwrite_edits) replaced.
  returned: success
  type: list
  elements: str
problems:
  description: Every reason for a refusal.
  returned: when the packs do not apply
  type: list
  elements: str
"""

import sys

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import EDITS, PACKS, RETENTION, conclude
from ..module_utils._files import standalone
from ..module_utils._records import needs


def main() -> None:
    module = AnsibleModule({**PACKS, **EDITS, **RETENTION, "python": {"type": "path"}}, supports_check_mode=True)
    options = {**module.params, "python": module.params["python"] or sys.executable}
    conclude(module, lambda: needs.answer(lambda: standalone.patch(options, module.check_mode, module._diff)))


if __name__ == "__main__":
    main()
