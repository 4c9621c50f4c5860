"""The files of a check's command. They travel inside the check, so each kept release has its own."""

from __future__ import annotations

import base64
import os
import re
from pathlib import Path
from typing import Any

from ...module_utils._base.errors import FleetError
from .._inputs import limits
from .sources import Blobs, Sources

MAX_BYTES = 4 << 20
Check = dict[str, Any]


def attach(check: Check, sources: Sources) -> Check:
    """With `files`: those that the command names by a relative path, and those that it `needs`."""
    if "payload" in check:
        raise FleetError(f"check {check['name']} has a `payload`, and a pack's check uses the pack's. Remove it.")
    command, top = check.get("command", []), sources.payload or sources.folder
    words = re.findall(r"[\w./+-]+", command) if isinstance(command, str) else command
    named = [word for word in words if word[:1] != "/" and ".." not in word.split("/") and os.path.isfile(top / word)]
    files = [file for name in (*named, *check.get("needs", [])) for file in sources.select(name).files]
    size = sum(path.stat().st_size for path in {file.path for file in files})
    limits.check_size(f"What check {check['name']} needs", size, MAX_BYTES, "Put large data on the node.")
    sent = {
        file.name: [base64.b64encode(file.path.read_bytes()).decode(), os.access(file.path, os.X_OK)] for file in files
    }
    return {**check, "files": sent} if sent else check


def of_users(check: Check) -> Check:
    """One of vllm_checks, which names its own payload."""
    if "payload" not in check:
        if "needs" in check:
            raise FleetError("`needs` has no `payload`. Name the controller's folder that holds those files.")
        return check
    folder = Path(os.path.expanduser(check["payload"]))
    if not os.path.isdir(folder):
        raise FleetError(f"its payload {folder} is no folder on the controller. Give the full path of one.")
    found = attach({key: value for key, value in check.items() if key != "payload"}, Sources(folder, folder, Blobs()))
    if "files" not in found:
        raise FleetError(f"its command names no file in {folder}. Use a path relative to that, or list `needs`.")
    return found
