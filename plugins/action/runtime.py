# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs import command as options
from ..plugin_utils._supply import runtimes


class ActionModule(NodeAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        check_mode = bool(self._task.check_mode)
        result = runtimes.provide(
            self, runtimes.read(self, args.get("runtime")), options.for_interpreter(args), check_mode
        )
        if check_mode and result["changed"]:
            result["warnings"] = [f"{result['python']} does not exist yet, and check mode does not install it."]
        return result
