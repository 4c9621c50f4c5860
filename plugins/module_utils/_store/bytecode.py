"""Keeps Python from running bytecode of a file's previous content."""

from __future__ import annotations

import os
import time
from typing import Iterable

from .._base import durable

CACHE = "__pycache__"


def purge(sources: Iterable[str]) -> None:
    """Delete the cached bytecode of these files, for every interpreter and optimisation level."""
    stems: dict[str, set[str]] = {}
    for source in sources:
        if source.endswith(".py"):
            folder, name = os.path.split(source)
            stems.setdefault(os.path.join(folder, CACHE), set()).add(name.split(".")[0])
    for cache, wanted in stems.items():
        if os.path.isdir(cache):
            stale = [name for name in os.listdir(cache) if name.split(".")[0] in wanted]
            for name in stale:
                durable.remove(os.path.join(cache, name))
            if stale:
                durable.sync(cache)


def outdate(successor: str, path: str) -> None:
    """Date `successor` at least a second after the file at `path`.

    Bytecode under a PYTHONPYCACHEPREFIX is beyond `purge`, and counts as fresh while its source's size and
    whole-second time are unchanged.
    """
    if path.endswith(".py") and os.path.isfile(path):
        when = max(time.time(), int(os.stat(path).st_mtime) + 1)
        os.utime(successor, (when, when))
