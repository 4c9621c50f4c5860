"""Changes as Ansible shows them: a list for the result, and texts for --diff."""

from __future__ import annotations

import os
from typing import Any

from .._store.blobs import Blobs
from .._store.records import Entry
from .._store.transaction import FileOperation
from .changes import Changes

MAX_FILE_BYTES = 256 << 10
MAX_TOTAL_BYTES = 8 << 20


def summary(changes: Changes, with_diff: bool) -> dict[str, Any]:
    """Call it before the commit, while the old files are still there."""
    result: dict[str, Any] = {
        "changes": [{"path": operation["path"], "action": _action(operation)} for operation in changes.files],
        "drift": [drift._asdict() for drift in changes.drift],
    }
    if with_diff:
        result["diff"] = _diffs(changes.files, changes.blobs)
    return result


def _action(operation: FileOperation) -> str:
    return "delete" if not operation["after"] else "replace" if operation["before"] else "create"


def _diffs(operations: list[FileOperation], blobs: Blobs) -> list[dict[str, str]]:
    diffs, room = [], MAX_TOTAL_BYTES
    for operation in operations:
        path, before, after = operation["path"], operation["before"], operation["after"]
        files = (path if before else None, blobs.path(after["sha"]) if after else None)
        old, new = (_text(file, min(room, MAX_FILE_BYTES)) for file in files)
        if old is None or new is None or old == new:
            old, new = _describe(before, files[0]), _describe(after, files[1])
        room -= len(old) + len(new)
        diffs.append(
            {
                "before_header": path if before else "/dev/null",
                "after_header": path if after else "/dev/null",
                "before": old,
                "after": new,
            }
        )
    return diffs


def _text(file: str | None, limit: int) -> str | None:
    """None for a binary or a large file."""
    if file is None:
        return ""
    if os.path.getsize(file) > limit:
        return None
    with open(file, "rb") as stream:
        data = stream.read()
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _describe(entry: Entry | None, file: str | None) -> str:
    if entry is None or file is None:
        return ""
    owner = f"{entry['uid']}:{entry['gid']}"
    return f"{os.path.getsize(file)} bytes, sha256 {entry['sha']}, mode {entry['mode']:04o}, owner {owner}\n"
