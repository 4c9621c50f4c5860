# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs import libraries


class ActionModule(NodeAction):
    module = "release"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        if args.get("state") == "earlier":  # verify needs it, and by then the old server has stopped
            libraries.require("jmespath")
        return self.call(args)
