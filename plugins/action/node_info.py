# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._engine import argv
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs.variables import Variables


class ActionModule(NodeAction):
    module = "node_info"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        """The options are read like the variables of their names. An empty `model` says that nothing is served."""
        names = ["python", "env"] if args.get("model") == "" else ["python", "env", "model", "args"]
        given = Variables({f"vllm_{name}": args.get(name) for name in (*names, "command")})
        options = {**args, **{name: given[f"vllm_{name}"] for name in names}, "command": None}
        argv.normalise(given["vllm_args"])  # Ansible logs a module's options on the node, a key among them too
        result = self.call(options)
        of_command = Variables({"vllm_command": args.get("command")})
        model = result.pop("model") or of_command["vllm_model"]
        return {
            **result,
            "env": {**result["node"]["env"], **options["env"]},
            "command": {"env": of_command["vllm_env"], "model": None if model == args.get("model") else model},
        }
