"""Stages the release that a node served at an earlier time, for an operator's rollback."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Optional

from .._base.errors import FleetError
from .._files import report
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._records.phases import Phase
from .._records.service import Act, Intent
from .._slot import history, holder, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store.store import Store
from .._verify import snapshot
from .._verify.snapshot import Health, Patience
from . import obstacles, todo


@dataclass(frozen=True)
class Rollback:
    act: Act
    as_of: float
    overwrite_edits: bool
    force: bool = False
    commit: Optional[str] = None  # the node's, when its history was read
    rehearse_only: bool = False
    allow_unauthenticated: bool = False  # today, whatever that release was deployed with


def stage_rollback(
    store: Store, asked: Rollback, secret_env: Mapping[str, str], patience: Patience, run: Run | None, check_mode: bool
) -> dict[str, Any]:
    with Slot.locked(store, check_mode) as slot, store.blobs() as blobs:
        if run and not check_mode:
            holder.refuse_if_held(store, run)
        if asked.commit not in (None, slot.state["commit"]):
            raise FleetError(f"{holder.last_name(store)} has just changed this node, so it was not touched. Run again.")
        release = slot.release(history.release_as_of(slot.service.history, asked.as_of))
        seen = snapshot.take(slot, patience)
        is_at_rest = slot.phase is Phase.STOPPED or (slot.phase is Phase.IN_SERVICE and seen.health is Health.ANSWERS)
        if (
            release.id == slot.service.release
            and is_at_rest
            and not (slot.service.attempt or slot.service.on_other_model)
        ):
            if not (check_mode or asked.rehearse_only):
                slot.roll_back_in_place(asked.as_of, asked.act)
            return todo.nothing(slot, seen).result(kind=release.kind, changes=[])
        if release.server is None:
            raise FleetError("This node served nothing before that deploy. Leave it out with --limit, or run remove.")

        changes = Changes(Survey(store, slot.state, SERVICE), release.roots, blobs)
        obstacles.refuse_release(changes, release, check_mode)
        changes.refuse_edits(asked.overwrite_edits)
        obstacles.refuse_server(slot, release.server, secret_env, slot.service.installed)
        obstacles.refuse_opening(slot, slot.service.installed, secret_env, asked.allow_unauthenticated)
        reasons = todo.restart_reasons(slot, changes, release, secret_env, seen)
        if reasons:
            obstacles.refuse_switch(slot, changes, asked.force)
        if not check_mode:
            at = (slot.state["commit"], changes.fingerprint())
            staged.save(
                slot, Staged(Intent.ROLLBACK, release, *at, asked.overwrite_edits, asked.force, as_of=asked.as_of)
            )
        prepared = todo.prepared(slot, release, secret_env, seen, reasons, [])
        return prepared.result(**report.summary(changes, with_diff=False))
