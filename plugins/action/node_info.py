# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from ..plugin_utils.action import NodeAction


class ActionModule(NodeAction):
    module = "node_info"
