"""Installed as the service's `sitecustomize`: each process notes which vLLM it imports, and for which release.

Verify reads the notes. It also puts the guard in place, keeps the workers' ports on loopback, and runs
the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

# guard.py and loopback.py, under the names that they have beside this file
GUARD, LOOPBACK = "fleetops_vllm_guard", "fleetops_vllm_loopback"


class Witness:
    """An import hook that finds nothing itself."""

    def __init__(self) -> None:
        self.root: str | None = None
        self.guards = False
        self.loopback = importlib.import_module(LOOPBACK)
        self.has_store_to_confine = self.loopback.is_wanted(os.environ)
        if self.has_store_to_confine:
            self.loopback.choose_interfaces()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "uvicorn.main" and not self.guards:  # uvicorn has just imported its Config
            self.guards = True
            importlib.import_module(GUARD).install()
        if self.has_store_to_confine and hasattr(sys.modules.get("torch.distributed"), "TCPStore"):
            self.has_store_to_confine = False
            self.loopback.confine_store()
        if name == "vllm" and self.root is None and "FLEETOPS_VLLM_RUN_DIR" in os.environ:  # an export has none
            specs = (
                hook.find_spec(name, path) for hook in sys.meta_path if hook is not self and hasattr(hook, "find_spec")
            )
            spec = next(filter(None, specs), None)
            if spec and spec.origin:
                self.root = os.path.realpath(os.path.dirname(spec.origin))
                self.note()
                os.register_at_fork(after_in_child=self.note)

    def note(self) -> None:
        path = os.path.join(os.environ["FLEETOPS_VLLM_RUN_DIR"], f"{os.getpid()}.json")
        with open(path + ".new", "w", encoding="utf-8") as stream:
            json.dump({"release": os.environ["FLEETOPS_VLLM_RELEASE"], "root": self.root}, stream)
        os.rename(path + ".new", path)


def run_hidden() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Witness())
    run_hidden()
