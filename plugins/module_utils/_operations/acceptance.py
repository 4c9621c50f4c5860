"""From a server that has passed its checks to one that is in service, and has stayed well."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Dict, Mapping, Optional

from .._base.blanking import Blanker
from .._base.errors import FleetError
from .._records.phases import Phase
from .._records.service import Act, Intent
from .._slot import holder, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import Store
from .._verify import snapshot
from .._verify.examination import log_tail
from .._verify.snapshot import Health, Patience, Snapshot
from . import retention, status, switch

INTERVAL = 0.25


@dataclass(frozen=True)
class Watch:
    """The server that was verified."""

    release: str
    pid: Optional[int]
    start: Optional[int]
    speed: Optional[Dict[str, float]] = None
    seconds: float = 0
    lets_go: bool = True


def mark_verified(store: Store, release_id: str, act: Act, speed: dict[str, float] | None) -> dict[str, Any]:
    """For a caller without a run, who need not have begun an attempt at a server that was running already."""
    with Slot.locked(store) as slot:
        attempt, entry = slot.service.attempt, staged.peek(slot, release_id)
        if entry and slot.service.release == release_id and not (attempt and attempt.release == release_id):
            switch.begin(slot, entry, switch.Switch(release_id, act))
        if slot.service.attempt or slot.phase is not Phase.IN_SERVICE or slot.service.release != release_id:
            _verify(slot, release_id, speed)
        secrets.forget_previous(store)
    return {"changed": True}


def mark_in_service(store: Store, release_id: str) -> dict[str, Any]:
    with Slot.locked(store) as slot:
        is_there = slot.phase is Phase.IN_SERVICE and slot.service.release == release_id and not slot.service.attempt
        return {"changed": True, "warnings": [] if is_there else _serve(slot, release_id)}


def accept(store: Store, watch: Watch, todays: Mapping[str, str], patience: Patience, run: Run) -> dict[str, Any]:
    """Make it the last good release, before a hook puts the node back in service."""
    with Slot.locked(store) as slot, holder.attending(store, run):
        _refuse_unwell(slot, watch, todays, patience)
        _verify(slot, watch.release, watch.speed)
    return {"changed": True}


def settle(store: Store, watch: Watch, todays: Mapping[str, str], patience: Patience, run: Run) -> dict[str, Any]:
    """Put it in service if it is not yet, and see that it stays well. After that, each further call only looks."""
    warnings = []
    with holder.attending(store, run):
        if Slot(store).service.attempt:
            with Slot.locked(store) as slot:
                holder.refuse_if_overtaken(store, run)
                _refuse_unwell(slot, watch, todays, patience)
                _verify(slot, watch.release, watch.speed)
                warnings = _serve(slot, watch.release)
        slot, deadline = Slot(store), time.monotonic() + watch.seconds
        seen = _refuse_unwell(slot, watch, todays, patience)
        while time.monotonic() < deadline:
            time.sleep(min(INTERVAL * (1 + watch.seconds // 5), max(deadline - time.monotonic(), 0)))
            seen = _refuse_unwell(slot, watch, todays, patience)
    if watch.lets_go and holder.is_held_by(store, run):
        with store.locked(create=False):
            holder.let_go(store, run)
    return {"snapshot": codec.encode(seen), "has_previous_secrets": secrets.has_previous(store), "warnings": warnings}


def close(store: Store, finished: str | None, patience: Patience, run: Run) -> dict[str, Any]:
    """The run's last call, where there is something to end. `finished` is a rollback that has reached every node."""
    if store.exists and (finished or holder.is_last(store, run)):
        with Slot.locked(store) as slot:
            if finished:
                slot.finish_rollback(finished)
            if holder.is_last(store, run):
                secrets.forget_previous(store)
                holder.let_go(store, run)
    return {"snapshot": codec.encode(status.look(Slot(store), patience))}


def _verify(slot: Slot, release_id: str, speed: dict[str, float] | None) -> None:
    attempt = slot.verify(release_id, speed)
    secrets.confirm(slot.store)
    if attempt.intent is Intent.REVERT:
        secrets.forget_previous(slot.store)


def _serve(slot: Slot, release_id: str) -> list[str]:
    """Returns warnings: a server that works is not reverted for a failure to tidy up."""
    attempt = slot.serve(release_id)
    staged.drop(slot, release_id)
    try:
        if attempt.keep_releases is not None:  # only after a deploy: a failed one's kernels stay for the next try
            retention.collect(slot, attempt.keep_releases)
    except FleetError as error:
        return [f"Old releases were not deleted: {error}"]
    return []


def _refuse_unwell(slot: Slot, watch: Watch, todays: Mapping[str, str], patience: Patience) -> Snapshot:
    seen = snapshot.take(slot, patience)
    if seen.pid is not None and (seen.pid, seen.start) != (watch.pid, watch.start):
        how = "has restarted"
    elif seen.health is not Health.ANSWERS:
        how = {Health.FROZEN: "is frozen", Health.SILENT: "does not answer"}.get(seen.health, "has ended")
    else:
        return seen
    blank = Blanker(todays, *secrets.known(slot.store))
    log = log_tail(slot.supervisor, blank, slot.service.started_at) if slot.supervisor else ""
    raise FleetError(
        f"The server of release {watch.release} {how} since it was verified.\nThe end of its log:\n{log}", unwell=True
    )
