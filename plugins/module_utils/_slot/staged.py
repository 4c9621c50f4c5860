"""staged.json: the releases that a node has been prepared for. Any run can make it again.

It has room for several, so that one operator's staging does not disturb another's rollout. A commit outdates them all.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from .._base import durable
from .._base.errors import FleetError
from .._files.kernels.spec import Planned
from .._records.release import Release, Server
from .._records.request import Request
from .._records.service import Intent
from .._store.records import RootRecord
from . import holder
from .slot import Slot

FILE = "staged.json"
ROOM = 3


@dataclass(frozen=True)
class TakesBack:
    """What a revert gives up, although it was verified."""

    act: bool = False
    secrets: bool = False


@dataclass(frozen=True)
class Staged:
    intent: Intent
    release: Release
    commit: Optional[str]  # the node's, at that time
    fingerprint: str  # of the files that will change
    overwrite_edits: bool
    force: bool = False
    # A deploy's
    request: Optional[Request] = None
    kernels: List[Planned] = field(default_factory=list)
    adopted: Dict[str, RootRecord] = field(default_factory=dict)
    hand_started: Optional[Server] = None
    marks: List[str] = field(default_factory=list)
    rehearsed: bool = True
    self_tested: bool = True
    only_checks: bool = False  # it is the release in service, with other checks
    # A start's
    takes_secrets: bool = False  # today's, since a server that was down may have missed a rotation
    # A rollback's
    as_of: Optional[float] = None
    # A revert's
    takes_back: TakesBack = field(default_factory=TakesBack)
    urgent: bool = False  # nothing that works is lost by the stop, so nothing is checked before it


@dataclass(frozen=True)
class _File:
    staged: List[Staged]


def current(slot: Slot) -> list[Staged]:
    """The latest comes first."""
    file = None if slot.is_outdated else slot.store.read_disposable(_File, FILE)
    return [each for each in file.staged if each.commit == slot.state["commit"]] if file else []


def peek(slot: Slot, release_id: str | None, intent: Intent | None = None) -> Staged | None:
    return next((each for each in current(slot) if _is(each, release_id, intent)), None)


def load(slot: Slot, release_id: str, intent: Intent | None = None) -> Staged:
    staged = peek(slot, release_id, intent)
    if staged is None:
        raise FleetError(
            f"Release {release_id} is not staged here, or no longer, so nothing was stopped. "
            f"{holder.last_name(slot.store)} may have changed the node: it has release {slot.service.release}. "
            "Run again."
        )
    return staged


def save(slot: Slot, staged: Staged) -> None:
    _write(slot, [staged, *(each for each in current(slot) if not _is(each, staged.release.id, staged.intent))])


def drop(slot: Slot, release_id: str) -> None:
    _write(slot, [each for each in current(slot) if not _is(each, release_id, None)])


def _is(staged: Staged, release_id: str | None, intent: Intent | None) -> bool:
    return staged.release.id == release_id and intent in (None, staged.intent)


def _write(slot: Slot, entries: list[Staged]) -> None:
    if entries:
        slot.store.write(_File(entries[:ROOM]), FILE, mode=0o600)
    else:
        durable.remove(slot.store.path(FILE))
