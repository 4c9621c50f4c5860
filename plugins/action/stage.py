# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs import requests
from ..plugin_utils._supply import needs


class ActionModule(NodeAction):
    """Stages files and kernels, without a server."""

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        answer = needs.stage(self, requests.of_files(self.variables))
        return {**codec.encode(answer.prepared), **answer.task_result()}
