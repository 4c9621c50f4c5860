"""Builds each kernel once for the whole fleet."""

from __future__ import annotations

import functools
import re
from typing import Any, Mapping

from ...module_utils._base.errors import FleetError
from .._base.board import Board
from . import transfer
from .transfer import Line


def build(line: Line, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those of the build module."""
    keys = [str(key) for key in options.get("kernels") or []]
    if not all(re.fullmatch(r"[0-9a-f]{64}", key) for key in keys):
        raise FleetError("`kernels` must list cache keys, as the stage module returns them.")
    board, attempts = Board("kernels"), max(int(options.get("attempts", 1)), 1)
    compiled: list[str] = []
    provided: list[str] = []

    def compile_here(key: str, share: list[str]) -> Any:
        line.say(f"provides kernel {keys.index(key) + 1} of {len(keys)} ({key[:12]}){' for the fleet' * bool(share)}")
        answer = line.call({**options, "kernels": [key], "share": share}, "build")
        provided.append(key)
        compiled.extend(answer["provided"])
        return answer["exports"]

    def compile_for_all(key: str) -> str:
        try:
            return str(compile_here(key, [key])[key])
        except FleetError as error:
            raise FleetError(f"The build failed on {line.host}. {error}", **error.details) from error

    built = {}
    for key in keys:
        if key in (options.get("share") or []):
            built[key] = transfer.made_once(board, key, functools.partial(compile_for_all, key), attempts).name
        else:
            compile_here(key, [])
    received = []
    if elsewhere := {key: sha for key, sha in built.items() if key not in provided}:
        parcel = transfer.along(line, {sha: board.folder / sha for sha in elsewhere.values()}, "kernels")
        sent = {"kernels": list(elsewhere), "share": [], "archive": {"path": parcel, "built": elsewhere}}
        received = line.call({**options, **sent}, "build")["provided"]
    return {"compiled": compiled, "received": received, "changed": bool(compiled or received)}
