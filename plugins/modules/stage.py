#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: stage
short_description: Compute a release on a node, and say what remains to be done
version_added: 0.1.0
description:
  - Answers with what the node needs first, or computes the release's files into the store. It touches no server.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.internal
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.predicts
options:
  request:
    description: What the action plugin has read from the variables.
    type: dict
  login:
    description: For an image's registry.
    type: str
  run:
    description: The run that asks.
    type: dict
  patience:
    description: How long the server may take to answer.
    type: dict
"""

EXAMPLES = r"""
- name: Stage the files and kernels of vllm_packs
  fleetops.vllm.stage:
"""

import os
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base import compiled
from ..module_utils._base.module import SECRETS, STATE_DIR, conclude


def stage(options: dict[str, Any], check_mode: bool, diff: bool) -> dict[str, Any]:
    with compiled.Cache(os.path.join(options["state_dir"], compiled.NAME)) as cache:
        from ..module_utils._operations.stage import answer
    result = answer(options, check_mode, diff)
    if not check_mode:
        cache.save_on_node()
    return result


def main() -> None:
    spec = {**STATE_DIR, **SECRETS, "request": {"type": "dict"}, "run": {"type": "dict"}, "patience": {"type": "dict"}}
    spec["login"] = {"type": "str", "no_log": True}
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: stage(module.params, module.check_mode, module._diff))


if __name__ == "__main__":
    main()
