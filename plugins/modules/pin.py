#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: pin
short_description: Write packs' pins from a node's original files
version_added: 0.1.0
description:
  - Runs the packs' steps against the node's original files, without changing them, and adds the hash of each
    original that a step changes to the pack's C(pins.sha256) on the controller.
  - Existing pins are kept, so nodes with different originals each add their variant. Shipped packs are left alone.
  - Refuses files that contradict the installer's own record, unless O(trust_modified) is set.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.packs
  - fleetops.vllm.options.read_only
  - fleetops.vllm.options.internal
options:
  python:
    description: The interpreter whose packages are read. The default is the one that runs this module.
    type: path
  image:
    description: The image in which that interpreter is, as the role C(vllm_probe) has provided it.
    type: dict
  model:
    description: The folder on the node that the packs' C(model:) targets are in.
    type: str
  trust_modified:
    description: Pin files that were changed after they were installed, as some vendors' images have them.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Pin a hotfix that stacks on a shipped pack
  fleetops.vllm.pin:
    packs:
      - honor_host
      - /srv/packs/hotfix
    python: /usr/bin/python3
"""

import sys

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import PACKS, conclude
from ..module_utils._files import standalone
from ..module_utils._records import needs


def main() -> None:
    spec = {
        **PACKS,
        "python": {"type": "path"},
        "image": {"type": "dict"},
        "model": {"type": "str"},
        "trust_modified": {"type": "bool", "default": False},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    options = {**module.params, "python": module.params["python"] or sys.executable}
    conclude(module, lambda: needs.answer(lambda: standalone.pins(options)))


if __name__ == "__main__":
    main()
