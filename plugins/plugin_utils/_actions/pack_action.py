"""The old bases of our actions, until each has moved to the functions of _supply."""

from __future__ import annotations

import os
from typing import Any

from ansible.errors import AnsibleError

from ...module_utils._base.errors import FleetError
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

    def find(self, path: str) -> str:
        """A relative path is looked up as `copy` does, then beside the inventory, then in the working folder."""
        try:
            return str(self._find_needle("files", path))  # type: ignore[no-untyped-call]
        except AnsibleError:
            folders = [str(folder) for folder in (self.task_vars.get("inventory_dir"), os.getcwd()) if folder]
        for folder in folders:
            if os.path.exists(os.path.join(folder, path)):
                return os.path.abspath(os.path.join(folder, path))
        raise FleetError(f"{path} is neither beside the playbook nor in {' or '.join(folders)}. Give its full path.")
