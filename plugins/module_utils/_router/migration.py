"""Takes over from vllm-router, which earlier versions of the collection installed."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from typing import Dict

from .._base import durable
from .._base.errors import FleetError
from .._store.store import Store
from .roster import Member, Roster, Settings

_MEMBERS, _SETTINGS = "members.json", "settings.json"
FILES = (_MEMBERS, _SETTINGS, "keeper.py", "runtimes", "wheels")


@dataclass(frozen=True)
class _Members:
    members: Dict[str, Member]


@dataclass(frozen=True)
class _Settings(Settings):
    key: str  # several are a line each


def read(store: Store, router: str) -> Roster | None:
    settings = store.read_disposable(_Settings, _SETTINGS)
    listed = store.read_disposable(_Members, _MEMBERS) or _Members({})
    return Roster(router, settings, listed.members, settings.key.splitlines()) if settings else None


def refuse_unmigrated(store: Store, router: str) -> None:
    if os.path.exists(store.path(_SETTINGS)):
        raise FleetError(
            f"{router} still runs vllm-router, which this version of the collection does not drive. "
            "Run router.yml once, which puts HAProxy in its place, and then run this again."
        )


def finish(store: Store) -> None:
    """Once HAProxy runs."""
    for path in map(store.path, FILES):
        shutil.rmtree(path) if os.path.isdir(path) else durable.remove(path)
