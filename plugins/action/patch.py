# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._supply import needs


class ActionModule(NodeAction):
    module = "patch"
    rescues_unreachable = False

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return needs.apply_packs(self, self.module, args)[0]
