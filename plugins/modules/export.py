#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: export
short_description: Write a node's release on the controller, as plain files and a Dockerfile
version_added: 0.2.0
description:
  - Takes a verified release from the node's store, and writes its changed files, its deletions, its checksums, its
    command and its environment into a folder on the controller. An image is built from that without Ansible.
  - Secret variables are named, and their values left out. A release with a secret in a file or a flag is refused.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options.internal
  - fleetops.vllm.options
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.read_only
options:
  release:
    description: The label or id of a release that the node keeps. The default is its last good one.
    type: str
  pieces:
    description: Set by the action plugin, to the content that it fetches. Leave it unset.
    type: list
    elements: list
"""

EXAMPLES = r"""
- name: Export what this node serves
  fleetops.vllm.export:
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import SECRETS, STATE_DIR, conclude
from ..module_utils._operations import export
from ..module_utils._slot import secrets
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store


def answer(options: dict[str, Any]) -> dict[str, Any]:
    store = Store(options["state_dir"])
    if options["pieces"]:
        return {"changed": False, "content": export.read(store, options["pieces"])}
    described, notes = export.describe(Slot(store), options["release"], secrets.unseal(options["secrets"]))
    return {"changed": False, "export": codec.encode(described), "notes": notes}


def main() -> None:
    spec = {
        **STATE_DIR,
        **SECRETS,
        "release": {"type": "str"},
        "pieces": {"type": "list", "elements": "list"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params))


if __name__ == "__main__":
    main()
