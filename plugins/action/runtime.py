# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._supply import runtimes


class ActionModule(NodeAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        changed, place = runtimes.of_host(self).provide()
        warnings = ["The node lacks what vllm_runtime names, and check mode does not bring it."] * (
            changed and not place
        )
        return {"changed": changed, **place, "warnings": warnings}
