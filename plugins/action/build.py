# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.build_action import BuildAction


class ActionModule(BuildAction):
    _supports_check_mode = False

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return self.build(args)
