"""The other servers of this collection on the same machine."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from .._base import processes
from .._store.store import Store
from . import systemctl

_LAUNCHER = re.compile(r'^ExecStart=.* -IS "?(/.*)/launcher"? serve$', re.MULTILINE)
_RUN_FOLDER = re.compile(rb"(?:^|\0)FLEETOPS_VLLM_RUN_DIR=([^\0]*)/run\0")


def stores(own: Store) -> list[Store]:
    """Those that have a unit, and those whose plain process runs."""
    folders = []
    for path in glob.glob(os.path.join(systemctl.UNITS, "*.service")):
        with suppress(FileNotFoundError, PermissionError):
            text = Path(path).read_text(encoding="utf-8", errors="replace")
            folders += [
                each.replace("%%", "%") for each in _LAUNCHER.findall(text) if text.startswith(systemctl.HEADER)
            ]
    for process in processes.every():
        folders += map(os.fsdecode, _RUN_FOLDER.findall(processes.read(process.pid, "environ")))
    others = {os.path.realpath(folder) for folder in folders} - {os.path.realpath(own.folder)}
    return [Store(folder) for folder in sorted(others) if os.access(os.path.join(folder, "state.json"), os.R_OK)]
