#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: runtime
short_description: Give a node the runtime that C(vllm_runtime) names
version_added: 0.2.0
description:
  - Takes one step of making the environment of a lock, or of getting an image. That outlives a lost connection.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.internal
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Says whether the node has it.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  step:
    description: The step.
    type: dict
  image:
    description: A step of getting an image, in place of O(step).
    type: dict
  login:
    description: For its registry.
    type: str
  python:
    description: The interpreter that the environment is made from.
    type: path
  env:
    description: The environment in which that is looked up.
    type: dict
    default: {}
  index:
    description: The indexes from which the node downloads.
    type: list
    elements: str
    default: []
"""

EXAMPLES = r"""
- name: Provide the runtime
  fleetops.vllm.runtime:
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._runtime import bringing, environments, installing
from ..module_utils._store import codec
from ..module_utils._store.store import Store


def answer(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    if options["image"]:
        asked = codec.decode(bringing.Step, options["image"])
        return bringing.answer(Store(options["state_dir"]), asked, options["login"], check_mode)
    base, step = environments.base_python(options["python"], options["env"]), options["step"]
    return installing.answer(Store(options["state_dir"]), base, codec.decode(installing.Step, step), options["index"])


def main() -> None:
    spec = {
        **STATE_DIR,
        "python": {"type": "path"},
        "env": {"type": "dict", "default": {}},
        "index": {"type": "list", "elements": "str", "default": [], "no_log": True},  # a URL may hold a password
        "step": {"type": "dict"},
        "image": {"type": "dict"},
        "login": {"type": "str", "no_log": True},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params, module.check_mode))


if __name__ == "__main__":
    main()
