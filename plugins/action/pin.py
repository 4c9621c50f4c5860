# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._base.errors import FleetError
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._packs import checksums
from ..plugin_utils._packs.loader import SHIPPED
from ..plugin_utils._supply import needs


class ActionModule(NodeAction):
    module = "pin"
    rescues_unreachable = False

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        result, bundle = needs.apply_packs(self, self.module, args)
        packs = zip(bundle.packs, bundle.folders)
        own = {pack["name"]: folder for pack, folder in packs if folder.resolve().parent != SHIPPED}
        if not own:
            raise FleetError("Only shipped packs are listed, and those are pinned already. List your pack's folder.")
        updates = (
            checksums.add_pins(folder, result["pins"][name], self._task.check_mode) for name, folder in own.items()
        )
        written = [str(file) for file in updates if file]
        return {**result, "changed": bool(written), "written": written}
