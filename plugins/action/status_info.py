# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from ..plugin_utils._actions.action import NodeAction


class ActionModule(NodeAction):
    module = "status_info"
