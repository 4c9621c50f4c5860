#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: runtime
short_description: Make the Python environment of a lock file on a node
version_added: 0.2.0
description:
  - Installs exactly the lock's wheels, with their hashes checked, into a new virtual environment in O(state_dir).
    The controller downloads them with pip, once for all hosts, and sends only those that a node lacks.
  - The environment never changes. An install outlives a lost connection, and an interrupted one is never used.
  - M(fleetops.vllm.stage) does this by itself. A later deploy deletes an environment that no release uses.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Reads the lock, and says whether the node has its environment. Downloads nothing.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  runtime:
    description:
      - C(lock) is a requirements file on the controller, with every package's version and hashes. It is required.
      - With C(index), a URL or a list of them, the node downloads the wheels from there by itself.
    type: dict
  python:
    description: The interpreter that the environment is made from. The default is C(python3).
    type: path
  env:
    description: The environment in which that interpreter is looked up.
    type: dict
    default: {}
  index:
    description: Set by the action plugin, to the URLs in O(runtime). Leave it unset.
    type: list
    elements: str
    default: []
  step:
    description: Set by the action plugin. Leave it unset.
    type: dict
"""

EXAMPLES = r"""
- name: Install the next vLLM ahead of its deploy
  fleetops.vllm.runtime:
    runtime: {lock: vllm-0.36.txt}
"""

RETURN = r"""
python:
  description: The environment's interpreter.
  returned: success
  type: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._runtime import environments, installing
from ..module_utils._store import codec
from ..module_utils._store.store import Store


def answer(options: dict[str, Any]) -> dict[str, Any]:
    base, step = environments.base_python(options["python"], options["env"]), options["step"]
    return installing.answer(Store(options["state_dir"]), base, codec.decode(installing.Step, step), options["index"])


def main() -> None:
    spec = {
        **STATE_DIR,
        "runtime": {"type": "dict"},
        "python": {"type": "path"},
        "env": {"type": "dict", "default": {}},
        "index": {"type": "list", "elements": "str", "default": [], "no_log": True},  # a URL may hold a password
        "step": {"type": "dict"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: answer(module.params))


if __name__ == "__main__":
    main()
