# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.scrape_action import ScrapeAction


class ActionModule(ScrapeAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return self.list_server(args)
