"""The old bases of our actions, until each has moved to the functions of _supply."""

from __future__ import annotations

from typing import Any

from ...module_utils._store.parcels import pack
from .._packs import loader, templates
from .._supply import needs
from .action import NodeAction

write_archive = pack


class PackAction(NodeAction):
    bundle: loader.Bundle

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        result, self.bundle = needs.apply_packs(self, self.module, args)
        return result

    def render(self, path: str) -> str:
        return templates.render(self, path)
