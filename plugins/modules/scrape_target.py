#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: scrape_target
short_description: Keep a node's server in a list for Prometheus's file discovery
version_added: 0.2.0
description:
  - Reads what the node is meant to serve, and adds, updates or drops its entry in a file on the controller.
  - The entries of other hosts stay as they are, and so does that of a host which cannot be reached.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options.internal
  - fleetops.vllm.options
  - fleetops.vllm.options.read_only
options:
  path:
    description: The file on the controller. Its name ends in C(.json).
    type: str
    required: true
  address:
    description: Where Prometheus reaches the node. The default is the server's own address, or else the host's.
    type: str
  labels:
    description: Further labels for the server's metrics.
    type: dict
    default: {}
"""

EXAMPLES = r"""
- name: List this server for Prometheus
  fleetops.vllm.scrape_target:
    path: /etc/prometheus/vllm.json
    labels:
      rack: b2
"""

RETURN = r"""
entry:
  description: The host's C(targets) and C(labels), or null if it has no server to scrape.
  returned: success
  type: dict
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._operations import target
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store


def describe(options: dict[str, Any]) -> dict[str, Any]:
    return {"changed": False, "target": codec.encode(target.read(Slot(Store(options["state_dir"]))))}


def main() -> None:
    spec = {
        **STATE_DIR,
        "path": {"type": "str", "required": True},
        "address": {"type": "str"},
        "labels": {"type": "dict", "default": {}},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: describe(module.params))


if __name__ == "__main__":
    main()
