#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: model
short_description: Take one step of bringing a model to the nodes
version_added: 0.2.0
description:
  - Copies the files of C(vllm_model_source) into the node's state folder, and verifies each. It touches no server.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.internal
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Says how much the node lacks.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  step:
    description: The step, which is taken for all hosts before the next.
    type: str
    choices: [list, ask, pull, offer, send, close]
  order:
    description: What the action plugin asks of the node for that.
    type: dict
  password:
    description: What the nodes of this run ask of each other.
    type: str
"""

EXAMPLES = r"""
- name: See what the node lacks of the model
  fleetops.vllm.model:
    step: ask
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._model.orders import Order, carry_out
from ..module_utils._store import codec
from ..module_utils._store.store import Store


def main() -> None:
    spec = {
        **STATE_DIR,
        "step": {"type": "str", "choices": ["list", "ask", "pull", "offer", "send", "close"]},
        "order": {"type": "dict"},
        "password": {"type": "str", "no_log": True},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    order, folder, password = (module.params[name] for name in ("order", "state_dir", "password"))
    conclude(module, lambda: carry_out(codec.decode(Order, order), Store(folder), password, module.check_mode))


if __name__ == "__main__":
    main()
