# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._base.errors import FleetError
from ..plugin_utils._health import checks
from ..plugin_utils.pack_action import PackAction


class ActionModule(PackAction):
    module = "stage"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        forbidden = args.get("forbid_log") or []
        if not isinstance(forbidden, list) or not all(forbidden):
            raise FleetError("vllm_forbid_log must be a list of texts, none of them empty.")
        forbidden = [*checks.catalogue()["forbid_log"], *forbidden]
        return super().act({**args, "checks": checks.resolve(args.get("checks") or []), "forbid_log": forbidden})

    def packs(self) -> list[Any]:
        return [{**pack, "checks": list(map(checks.ordered, pack["checks"]))} for pack in self.bundle.packs]
