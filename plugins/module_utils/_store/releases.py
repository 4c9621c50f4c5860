"""Release records in the store, and the collection of what none of them needs.

A record never changes. One id can still have several: a kernel that is built again has other bytes, and a payload's
commit may move while its files do not. The first is named by the id, and each further one `ID.DIGEST`.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Collection, Dict, Iterable, List, Mapping, Optional, TypeVar

from .._base import digests, durable, paths
from .._base.errors import Damaged, FleetError
from . import codec, migrations
from .records import SERVICE_FORMAT, RootRecord, State, view_of
from .store import Store, decoded, read_record

ID_LENGTH = 12
_T = TypeVar("_T")


@dataclass(frozen=True)
class Contents:
    """What every record has, whoever its owner is."""

    id: str
    owner: str
    roots: Dict[str, RootRecord]
    blobs: List[str]  # the other names that it keeps in the store
    kernels: List[str] = field(default_factory=list)
    server: Optional[Dict[str, Any]] = None


def save(store: Store, release: object, mode: int = 0o644) -> str:
    """Returns the record's name."""
    record: dict[str, Any] = {**codec.encode(release), "format": SERVICE_FORMAT}
    for name in (record["id"], f"{record['id']}.{digests.of_value(record)[:ID_LENGTH]}"):
        try:
            found = _read(store, name)
        except Damaged:
            found = None
        if found is None:
            store.write(record, "releases", name + ".json", mode=mode)
        if found in (None, record):
            break
    return str(name)


def load(store: Store, kind: type[_T], name: str) -> _T:
    try:
        record = _read(store, name)
        release = decoded(kind, record, store.path("releases", name + ".json")) if record else None
    except Damaged as error:
        advice = "Restore it from a backup. Or delete it, and deploy that release's packs again."
        raise Damaged(error.path, error.how, advice) from error
    if release is None:
        raise FleetError(f"{store.folder} no longer holds release {_id_of(name)}. Deploy its packs again.")
    return release


def _read(store: Store, name: str) -> dict[str, Any] | None:
    record = read_record(store.path("releases", name + ".json"), ["id"])
    return migrations.release(record) if record else None


def contents(roots: Mapping[str, RootRecord]) -> set[str]:
    managed = [(file, view_of(root)) for root in roots.values() for file in root["files"].values()]
    needed = [*(file["current"] for file, __ in managed), *(file["original"] for file, view in managed if not view)]
    return {entry["sha"] for entry in needed if entry}


def collect(store: Store, state: State, owner: str, keep: Collection[str], also: Iterable[str] = ()) -> list[Contents]:
    """Delete this owner's records but those named in `keep`, then all content that nothing needs. Returns the rest."""
    kept = []
    for name in records(store):
        if name in keep or _is_anothers(store, name, owner, state):
            kept.append(load(store, Contents, name))
        else:
            durable.remove(store.path("releases", name + ".json"))
    needed = contents(state["roots"]).union(also, *(contents(each.roots).union(each.blobs) for each in kept))
    for name in set(paths.names(store.path("blobs"))) - needed:
        durable.remove(store.path("blobs", name))
    return kept


def _is_anothers(store: Store, name: str, owner: str, state: State) -> bool:
    record = store.read_disposable(Contents, "releases", name + ".json")
    if record is None:  # nothing says whose it was, so it goes only if there is no other owner
        return bool(state["patched"] and state["service"])
    return record.owner != owner


def newest_first(store: Store) -> list[Contents]:
    """Every sound record."""
    names = sorted(records(store), key=lambda name: -os.path.getmtime(store.path("releases", name + ".json")))
    return list(filter(None, (store.read_disposable(Contents, "releases", name + ".json") for name in names)))


def stored(store: Store) -> list[str]:
    """The ids."""
    return sorted(set(map(_id_of, records(store))))


def _id_of(name: str) -> str:
    return name.partition(".")[0]


def records(store: Store) -> list[str]:
    return [name[: -len(".json")] for name in paths.names(store.path("releases")) if name.endswith(".json")]
