#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: router
short_description: Take one step of the role vllm_router
version_added: 0.2.0
description:
  - Installs or removes vllm-router, takes a server out of it, or puts one back.
  - The steps' names and results may change with the role, so use the role.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Says whether the router would change or restart. Downloads nothing, and sends it no request.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  step:
    description: The step.
    type: str
    required: true
  settings:
    description: To install or remove a router, its variables, without their prefix.
    type: dict
  server:
    description: To put a server back, what the step C(locate) has returned.
    type: dict
  state_dir:
    description: For the step C(locate), the server's state folder. For the others, the action plugin sets it.
    type: path
    default: /var/lib/vllm-fleet
  secrets:
    description: Set by the action plugin. Leave it unset.
    type: dict
  call:
    description: Set by the action plugin. Leave it unset.
    type: dict
"""

EXAMPLES = r"""
- name: Take this host's server out of its router
  ansible.builtin.include_role:
    name: fleetops.vllm.vllm_router
    tasks_from: take_out
"""

RETURN = r"""
members:
  description: For each member, C(in), C(out) or C(down).
  returned: after an install
  type: dict
restarted:
  description: Whether the router was started or restarted.
  returned: after an install
  type: bool
proved:
  description: What requests to the router have shown.
  returned: after an install
  type: list
  elements: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.errors import given
from ..module_utils._base.module import SECRETS, STATE_DIR, conclude
from ..module_utils._operations import target
from ..module_utils._router import membership
from ..module_utils._router.service import Order, Service
from ..module_utils._slot import secrets
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store

MOVES = {"take_out": membership.take_out, "put_back": membership.put_back}


def answer(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    store, step = Store(options["state_dir"]), options["step"]
    if step == "locate":
        return {"changed": False, "target": codec.encode(target.read(Slot(store)))}
    if step in MOVES:
        return MOVES[step](store, codec.decode(membership.Move, options["call"]), check_mode)
    order = codec.decode(Order, options["call"])
    service = Service(store, order, "\n".join(secrets.keys(secrets.unseal(options["secrets"]))))
    if step == "check":
        return service.check()
    return service.remove(check_mode) if step == "absent" else service.install(given(order.python), check_mode)


def main() -> None:
    spec = {
        **STATE_DIR,
        **SECRETS,
        "step": {"type": "str", "required": True},
        "settings": {"type": "dict"},
        "server": {"type": "dict"},
        "call": {"type": "dict"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params, module.check_mode), has_store=False)


if __name__ == "__main__":
    main()
