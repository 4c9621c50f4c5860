#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: build
short_description: Build a staged release's kernels, each once for the whole fleet
version_added: 0.1.0
description:
  - Of the nodes that lack a kernel, the first compiles it. The others receive the binary through the controller,
    hash-checked. A build goes on if the connection drops, and the next run picks it up.
  - Only the node's kernel cache is changed.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.internal
  - fleetops.vllm.options.acts
options:
  release:
    description: The id from M(fleetops.vllm.stage).
    type: str
    required: true
  kernels:
    description: The cache keys of the kernels that this node must have.
    type: list
    elements: str
    required: true
  share:
    description: Those of O(kernels) that other nodes of this run need too.
    type: list
    elements: str
    default: []
  attempts:
    description: On how many nodes a kernel's build may fail before the rest give up without compiling.
    type: int
    default: 1
  archive:
    description: Set by the action plugin, to other nodes' builds. Leave it unset.
    type: dict
"""

EXAMPLES = r"""
- name: Build what the staged release lacks
  fleetops.vllm.build:
    release: "{{ staged.release }}"
    kernels: "{{ staged.kernels | rejectattr('built') | map(attribute='key') }}"
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._operations.build import provide_kernels
from ..module_utils._store.store import Store


def main() -> None:
    spec = {
        **STATE_DIR,
        "release": {"type": "str", "required": True},
        "kernels": {"type": "list", "elements": "str", "required": True},
        "share": {"type": "list", "elements": "str", "default": []},
        "attempts": {"type": "int", "default": 1},
        "archive": {"type": "dict"},
    }
    module = AnsibleModule(spec)
    asked = [module.params[name] for name in ("release", "kernels", "share", "archive")]
    conclude(module, lambda: provide_kernels(Store(module.params["state_dir"]), *asked))


if __name__ == "__main__":
    main()
