# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.stage_action import StageAction


class ActionModule(StageAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return self.stage(args)
