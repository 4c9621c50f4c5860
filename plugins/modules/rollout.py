#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: rollout
short_description: Take one step of the collection's own playbooks
version_added: 0.2.0
description:
  - The role C(vllm_server) puts these steps in order.
  - A node's failure is noted for the report, and does not fail the task.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.internal
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.predicts
options:
  verb:
    description: For a host's first step, what the playbook is to do.
    type: str
  step:
    description: Any step but a verb's usual first one.
    type: str
  failure:
    description: For O(step=after_hook), the hook's error.
    type: str
  result:
    description: For O(step=note), the result of a task that the playbook has run itself.
    type: dict
  call:
    description: Set by the action plugin, to what it asks of the node. Leave it unset.
    type: dict
"""

EXAMPLES = r"""
- name: Deploy through the role, which takes these steps
  ansible.builtin.include_role:
    name: fleetops.vllm.vllm_server
"""

import os
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base import compiled
from ..module_utils._base.module import SECRETS, STATE_DIR, conclude


class Unlogged(AnsibleModule):
    def _log_invocation(self) -> None:
        """A call may hold clients' requests. With no_log, Ansible would blank their words in the answer."""


def answer(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    with compiled.Cache(os.path.join(options["state_dir"], compiled.NAME)) as cache:
        from ..module_utils._operations import calls
        from ..module_utils._slot import secrets
        from ..module_utils._store import codec
    call = codec.decode(calls.Call, options["call"])
    result = calls.answer(call, options["state_dir"], secrets.unseal(options["secrets"]), check_mode)
    if not (check_mode or call.reads):
        cache.save_on_node()
    return result


def main() -> None:
    texts = {name: {"type": "str"} for name in ("verb", "step", "failure")}
    spec = {**STATE_DIR, **SECRETS, **texts, "result": {"type": "dict"}, "call": {"type": "dict"}}
    module = Unlogged(spec, supports_check_mode=True)  # type: ignore[no-untyped-call]
    conclude(module, lambda: answer(module.params, module.check_mode))


if __name__ == "__main__":
    main()
