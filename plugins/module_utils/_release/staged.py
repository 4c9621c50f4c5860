"""staged.json: the release that a node has been prepared for, and what was true of the node then."""

from __future__ import annotations

from typing import Any, TypedDict

from .._base import durable
from .._base.errors import FleetError
from .._kernels.spec import Planned
from .._patch.changes import Changes
from .._service.records import Release, Server
from .._store.records import RootRecord
from .._store.store import Store

FILE = "staged.json"


class Staged(TypedDict):
    release: str
    roots: dict[str, RootRecord]  # the release's; its record has others if a kernel was built again
    request: Any  # the stage module's options; None for a release that was served before
    kernels: list[Planned]
    adopted: dict[str, RootRecord]
    legacy: Server | None
    overwrite_edits: bool
    node_state: list[Any]  # see `observe`
    rehearsed: bool
    self_tested: bool
    as_of: float | None  # a rollback undoes every deploy after this time
    healing: bool


def observe(changes: Changes) -> list[Any]:
    return [changes.survey.state["commit"], changes.fingerprint()]


def new(changes: Changes, release: Release, proven: bool, overwrite_edits: bool) -> Staged:
    """A `proven` release has served here, and needs no rehearsal."""
    return Staged(
        release=release["id"],
        roots=release["roots"],
        request=None,
        kernels=[],
        adopted=changes.survey.adopted,
        legacy=None,
        overwrite_edits=overwrite_edits,
        node_state=observe(changes),
        rehearsed=proven,
        self_tested=proven,
        as_of=None,
        healing=False,
    )


def save(store: Store, staged: Staged) -> None:
    store.write(staged, FILE, mode=0o600)


def peek(store: Store) -> Staged | None:
    staged: Staged | None = store.read(FILE)
    return staged


def peek_for(store: Store, release_id: str) -> Staged | None:
    """None also if another run has staged something else since."""
    staged = peek(store)
    return staged if staged and staged["release"] == release_id else None


def load(store: Store, release_id: str) -> Staged:
    staged = peek(store)
    if staged is None or staged["release"] != release_id:
        now = f"release {staged['release']}" if staged else "nothing"
        raise FleetError(f"Release {release_id} was to be staged here, and {now} is. Is another deploy running?")
    return staged


def clear(store: Store) -> None:
    durable.remove(store.path(FILE))
