"""Release records in the store, and the collection of what none of them needs."""

from __future__ import annotations

import os
from typing import Any, Container, Mapping

from .._base import durable
from .._base.errors import FleetError
from .records import FORMAT, RootRecord, State
from .store import Store

ID_LENGTH = 12


def save(store: Store, release: Mapping[str, Any]) -> None:
    """A record has at least `id`, `owner`, `roots`, and in `blobs` the other names that it keeps in the store."""
    if store.read("releases", release["id"] + ".json") != {**release, "format": FORMAT}:
        store.write(release, "releases", release["id"] + ".json")


def load(store: Store, release_id: str) -> Any:
    release = store.read("releases", release_id + ".json")
    if release is None:
        raise FleetError(f"{store.folder} no longer holds release {release_id}. Deploy its packs again.")
    return release


def contents(roots: Mapping[str, RootRecord]) -> set[str]:
    managed = (file for root in roots.values() for file in root["files"].values())
    return {entry["sha"] for file in managed for entry in (file["original"], file["current"]) if entry}


def collect(store: Store, state: State, owner: str, keep: Container[str | None]) -> None:
    """Delete this owner's other releases, then all content that neither a release nor a live root needs."""
    needed = contents(state["roots"])
    for release_id in stored(store):
        release = load(store, release_id)
        if release["owner"] == owner and release_id not in keep:
            durable.remove(store.path("releases", release_id + ".json"))
        else:
            needed |= contents(release["roots"]) | set(release["blobs"])
    for name in set(_names(store.path("blobs"))) - needed:
        durable.remove(store.path("blobs", name))


def stored(store: Store) -> list[str]:
    return [name[: -len(".json")] for name in _names(store.path("releases")) if name.endswith(".json")]


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
