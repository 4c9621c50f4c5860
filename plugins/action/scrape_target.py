# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._reports import scrape_targets


class ActionModule(NodeAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return scrape_targets.list_server(self, args)
