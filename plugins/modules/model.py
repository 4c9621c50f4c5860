#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: model
short_description: Take one step of bringing a model to the nodes
version_added: 0.2.0
description:
  - Copies a model's files, but for the unused ones, from a hub, the controller or one host into the nodes' state
    folders, and verifies each. It touches no server.
  - The C(vllm_server) role calls it for C(vllm_model_source), with each step in turn for all hosts. Use that role.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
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
    description: The step. V(list) and V(pull) are delegated to the source, if that is a host.
    type: str
    choices: [list, ask, pull, offer, send, close]
  settings:
    description: The role's variables, as C(vllm_server_source) has them.
    type: dict
  order:
    description: Set by the action plugin. Leave it unset.
    type: dict
  password:
    description: Set by the action plugin, to what the nodes of this run ask of each other. Leave it unset.
    type: str
"""

EXAMPLES = r"""
- name: See what the node lacks of the model
  fleetops.vllm.model:
    step: ask
    state_dir: "{{ vllm_state_dir }}"
    settings: "{{ vllm_server_source }}"
  register: copy
"""

RETURN = r"""
path:
  description: Where the node will have the model.
  returned: for O(step=ask)
  type: str
name:
  description: What clients call it, unless a flag says otherwise.
  returned: for O(step=ask)
  type: str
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
        "settings": {"type": "dict"},
        "order": {"type": "dict"},
        "password": {"type": "str", "no_log": True},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    order, folder, password = (module.params[name] for name in ("order", "state_dir", "password"))
    conclude(module, lambda: carry_out(codec.decode(Order, order), Store(folder), password, module.check_mode))


if __name__ == "__main__":
    main()
