"""Builds each kernel once for the whole fleet: for the build module, and for a rollout."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

from ...module_utils._base import locks
from ...module_utils._base.errors import FleetError
from ...module_utils._files.kernels.cache import LOCK_TIMEOUT
from .._packs.loader import run_folder
from .action import ModuleFailed, NodeAction


class BuildAction(NodeAction):
    """Each host's worker runs this. They elect a builder through a lock in Ansible's own folder for the run."""

    def build(self, args: dict[str, Any]) -> dict[str, Any]:
        keys = [str(key) for key in args.get("kernels") or []]
        if not all(re.fullmatch(r"[0-9a-f]{64}", key) for key in keys):
            raise FleetError("`kernels` must list cache keys, as the stage module returns them.")
        result: dict[str, Any] = {"compiled": [], "received": []}
        for key in keys:
            how = self._provide(key, {**args, "kernels": [key], "share": []}, key in (args.get("share") or []))
            if how:
                result[how].append(key)
        return {**result, "changed": any(result.values())}

    def _provide(self, key: str, args: dict[str, Any], shared: bool) -> str | None:
        if not shared:
            return "compiled" if self.call(args, "build")["changed"] else None
        folder = run_folder() / f"kernel-{key}"
        folder.mkdir(exist_ok=True)
        with locks.locked(str(folder), LOCK_TIMEOUT):
            if not (folder / "sha").exists():
                return "compiled" if self._build_for_all(key, args, folder) else None
        archive = {"path": self.upload(str(folder / "archive")), "sha": (folder / "sha").read_text()}
        return "received" if self.call({**args, "archive": archive}, "build")["changed"] else None

    def _build_for_all(self, key: str, args: dict[str, Any], folder: Path) -> bool:
        failures = sorted(folder.glob("failure-*"))
        if len(failures) >= max(int(args.get("attempts", 1)), 1):
            raise FleetError(failures[-1].read_text())
        self.say(f"provides kernel {key[:12]} for the fleet")
        try:
            built = self.call({**args, "share": [key]}, "build")
        except ModuleFailed as error:
            (folder / f"failure-{len(failures):06}").write_text(f"The build failed on {self.host}. {error}")
            raise
        (folder / "archive").write_bytes(base64.b64decode(built["exports"][key]["content"]))
        (folder / "sha").write_text(built["exports"][key]["sha"])
        return bool(built["changed"])
