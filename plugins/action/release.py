# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils import libraries
from ..plugin_utils.action import NodeAction


class ActionModule(NodeAction):
    module = "release"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        if args.get("state") == "earlier":  # verify needs it, and by then the old server has stopped
            libraries.require("jmespath")
        return self.call(args)
