#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: router
short_description: Take one step of the role vllm_router
version_added: 0.2.0
description:
  - Installs or removes the endpoint, takes a server out of it, or puts one back.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options.internal
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Says whether the router would change. It asks the servers for their models, and the router nothing.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  step:
    description: The step.
    type: str
    required: true
  server:
    description: For the step C(locate), the server's host, if it is not the task's.
    type: str
  servers:
    description: What the step C(locate) has returned.
    type: list
    elements: dict
  state_dir:
    description: Set by the action plugin. Leave it unset.
    type: path
    default: /var/lib/vllm-fleet
  script:
    description: Set by the action plugin. Leave it unset.
    type: str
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

import re
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import SECRETS, STATE_DIR, conclude
from ..module_utils._operations import target
from ..module_utils._router.membership import Membership, Move
from ..module_utils._router.roster import CERTIFICATE, TLS, Running
from ..module_utils._router.service import Order, Outcome, Service
from ..module_utils._slot import secrets
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store

MOVES = {"take_out": Membership.take_out, "put_back": Membership.put_back, "keep_keys": Membership.keep_keys}


def locate(slot: Slot) -> Running | None:
    found, server = target.read(slot), slot.service.installed
    if not (found and server):
        return None
    files = [server.args.get("ssl-certfile"), server.args.get("ssl-ca-certs")] * ("ssl-certfile" in server.args)
    text = "".join(Path(path).read_text("ascii", "replace") for path in files if path)
    return Running(found.address, found.port, "\n".join(re.findall(CERTIFICATE, text)))  # and not a key beside them


def act(store: Store, options: dict[str, Any], check_mode: bool) -> Outcome:
    step, script, sealed = options["step"], options["script"], secrets.unseal(options["secrets"])
    if step in MOVES:
        move = codec.decode(Move, options["call"])
        return MOVES[step](Membership(store, move, script, secrets.keys(sealed), check_mode))
    service = Service(store, codec.decode(Order, options["call"]), script, secrets.keys(sealed), sealed.get(TLS, ""))
    if step == "check":
        return service.check()
    return service.remove(check_mode) if step == "absent" else service.install(check_mode)


def answer(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    store = Store(options["state_dir"])
    if options["step"] == "locate":
        return {"changed": False, "running": codec.encode(locate(Slot(store)))}
    return dict(codec.encode(act(store, options, check_mode)))


def main() -> None:
    spec = {
        **STATE_DIR,
        **SECRETS,
        "step": {"type": "str", "required": True},
        "server": {"type": "str"},
        "servers": {"type": "list", "elements": "dict"},
        "script": {"type": "str"},
        "call": {"type": "dict"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params, module.check_mode), has_store=False)


if __name__ == "__main__":
    main()
