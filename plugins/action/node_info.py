# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._engine import argv
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs import command as options


class ActionModule(NodeAction):
    module = "node_info"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        args, command = options.for_probe(args)
        argv.normalise(options.flags_of(args))  # Ansible logs a module's options on the node, a key among them too
        result = self.call(args)
        found = result.pop("model")
        model = command.own.get("model") or (found if found != args.get("model") else None)
        return {**result, "command": {"env": command.env, "model": model}}
