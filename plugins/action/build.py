# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._supply import kernels


class ActionModule(NodeAction):
    _supports_check_mode = False

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return kernels.build(self, args)
