# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._base.errors import FleetError
from ..plugin_utils import libraries
from ..plugin_utils._health import checks
from ..plugin_utils._packs import refs
from ..plugin_utils.pack_action import PackAction


class ActionModule(PackAction):
    module = "stage"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        if args.get("server"):  # verify needs it, and by then the old server has stopped
            libraries.require("jmespath")
        forbidden = args.get("forbid_log") or []
        if not isinstance(forbidden, list) or not all(forbidden):
            raise FleetError("vllm_forbid_log must be a list of texts, none of them empty.")
        forbidden = [*checks.catalogue()["forbid_log"], *forbidden]
        ref, commits = args.pop("payload_ref", None), args.pop("payload_commits", None)
        payloads: dict[int, refs.Payload] = {}
        if "packs" in args:
            args["packs"], payloads = refs.choose(args["packs"], ref, commits)
        result = super().act({**args, "checks": checks.resolve(args.get("checks") or []), "forbid_log": forbidden})
        return {**result, "payloads": refs.seen(payloads, self.bundle.packs)}

    def packs(self) -> list[Any]:
        return [{**pack, "checks": list(map(checks.ordered, pack["checks"]))} for pack in self.bundle.packs]
