# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._command import options
from ..plugin_utils.action import NodeAction


class ActionModule(NodeAction):
    module = "node_info"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        args, command = options.for_probe(args)
        return {**self.call(args), "command": {"env": command.env, "model": command.own.get("model")}}
