# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from ..plugin_utils._actions.pack_action import PackAction


class ActionModule(PackAction):
    module = "patch"
    rescues_unreachable = False
