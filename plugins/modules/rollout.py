#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: rollout
short_description: Take one step of the collection's own playbooks
version_added: 0.2.0
description:
  - The role C(vllm_server) puts these steps in order. Their names and results may change with the role, so use the
    role. For a rollout of your own, use M(fleetops.vllm.stage), M(fleetops.vllm.release) and M(fleetops.vllm.health).
  - A node's failure is noted for the report, and does not fail the task.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.predicts
options:
  step:
    description: The step.
    type: str
  settings:
    description: For a host's first step, its variables, without their prefix.
    type: dict
  release:
    description: For O(step=stage), the options of M(fleetops.vllm.stage).
    type: dict
  variants:
    description: For a comparison, what each variant changes in O(release).
    type: raw
  allow_unauthenticated:
    description: For O(step=stage_rollback), whether a server may lose its key.
    type: bool
  failure:
    description: For O(step=hook_failed), the hook's error.
    type: str
  result:
    description: For O(step=note), the result of a task that the playbook has run itself.
    type: dict
  is_complete:
    description: For O(step=close), whether the run has reached every node.
    type: bool
  prometheus:
    description: For O(step=outcome), the options of M(fleetops.vllm.scrape_target). Without C(path), nothing is listed.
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

RETURN = r"""
result:
  description: The host's result so far.
  returned: for a host's steps after its first
  type: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import SECRETS, conclude
from ..module_utils._operations import calls
from ..module_utils._slot import secrets
from ..module_utils._store import codec


def answer(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    result = calls.answer(codec.decode(calls.Call, options["call"]), secrets.unseal(options["secrets"]), check_mode)
    return {"node_warnings": result.pop("warnings", []), **result}


def main() -> None:
    spec = {
        **SECRETS,
        "step": {"type": "str"},
        "settings": {"type": "dict"},
        "release": {"type": "dict"},
        "variants": {"type": "raw"},
        "allow_unauthenticated": {"type": "bool"},
        "failure": {"type": "str"},
        "result": {"type": "dict"},
        "is_complete": {"type": "bool"},
        "prometheus": {"type": "dict"},
        "call": {"type": "dict"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params, module.check_mode))


if __name__ == "__main__":
    main()
