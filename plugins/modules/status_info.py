#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: status_info
short_description: Report a node's release, phase, health and drift
version_added: 0.1.0
description:
  - Reads the state folder, hashes the managed files, and asks the server's C(/health).
  - It takes no lock, so it also answers during a deploy.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.patience
  - fleetops.vllm.options.read_only
options:
  roots:
    description: The node's vLLM roots. By them a lost or mistyped state folder is told from a new node.
    type: list
    elements: path
    default: []
"""

EXAMPLES = r"""
- name: Fail on drift
  fleetops.vllm.status_info:
  register: node
  failed_when: node.status.drift | length > 0
"""

RETURN = r"""
status:
  description: The node's state.
  returned: success
  type: dict
  contains:
    release:
      description: The committed release, or null.
      type: str
    label:
      description: The deploy that brought it, or null.
      type: str
    phase:
      description: How far the last run came. Only V(in service) counts as done.
      type: str
    staged:
      description: A release that is staged and not yet in service, or null.
      type: str
    last_good:
      description: The release to which a failure returns, or null.
      type: str
    running:
      description: Whether the server's process runs.
      type: bool
    pid:
      description: That process, or null.
      type: int
    health:
      description: One of V(answers), V(loading), V(does not answer), V(frozen), V(down) and V(none).
      type: str
    held_by:
      description: The run that is changing the node, or was when it died. Otherwise null.
      type: str
    packs:
      description: The release's packs, each with its C(name) and its payload's git C(commit).
      type: list
      elements: dict
    speed:
      description: The release's C(tokens_per_second) and C(first_token_seconds) when it was verified, or null.
      type: dict
    drift:
      description: Managed files that something else has changed, as C(path) and C(kind).
      type: list
      elements: dict
    history:
      description: The verified deploys, oldest first, each with C(id), C(label), C(time), C(release) and C(undone).
      type: list
      elements: dict
    attempt:
      description: A deploy that has begun and is not yet in service, in the same form, or null.
      type: dict
    releases:
      description: The releases that the store still holds.
      type: list
      elements: str
    left_out:
      description: The release's optional kernels that did not build or load, each with the reason. Absent if none.
      type: list
      elements: str
    stop:
      description: For a server that the stop playbook keeps down, C(who), C(time) and any C(reason). Otherwise absent.
      type: dict
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import PATIENCE, STATE_DIR, conclude
from ..module_utils._operations import status
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store
from ..module_utils._verify.snapshot import Patience


def describe(options: dict[str, Any]) -> dict[str, Any]:
    reading = status.read(Slot(Store(options["state_dir"])), options["roots"], codec.decode(Patience, options))
    return {"changed": False, "status": codec.encode(reading.status)}


def main() -> None:
    spec = {**STATE_DIR, **PATIENCE, "roots": {"type": "list", "elements": "path", "default": []}}
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: describe(module.params))


if __name__ == "__main__":
    main()
