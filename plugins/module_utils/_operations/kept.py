"""Stages a release that the node has served: an earlier one for a rollback, or its own for a restart."""

from __future__ import annotations

from dataclasses import replace

from .._base.errors import FleetError
from .._files import report
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._records.calls import Rollback
from .._records.phases import Phase
from .._records.service import Intent
from .._slot import history, holder, staged
from .._slot.staged import Staged
from .._verify import checks, snapshot
from .._verify.snapshot import Health
from . import obstacles, todo
from .todo import Prepared
from .visit import Visit

REJOINS = "its replica restarts"


def stage_rollback(visit: Visit, asked: Rollback) -> Prepared:
    store, secret_env, check_mode = visit.store, visit.secrets, visit.check_mode
    with visit.slot() as slot, store.blobs() as blobs:
        if asked.commit not in (None, slot.state["commit"]):
            raise FleetError(f"{holder.last_name(store)} has just changed this node, so it was not touched. Run again.")
        service, seen = slot.service, snapshot.take(slot, visit.patience)
        release = slot.release(history.release_as_of(service.history, asked.as_of))
        is_at_rest = slot.phase is Phase.STOPPED or (slot.phase is Phase.IN_SERVICE and seen.health is Health.ANSWERS)
        if release.id == service.release and is_at_rest and not (service.attempt or service.on_other_model):
            if not (check_mode or asked.rehearse_only):
                slot.roll_back_in_place(asked.as_of, asked.act)
            return replace(todo.nothing(slot, seen), kind=release.kind)
        if release.server is None:
            raise FleetError("This node served nothing before that deploy. Leave it out with --limit, or run remove.")

        changes = Changes(Survey(store, slot.state, SERVICE), release.roots, blobs)
        obstacles.refuse_release(changes, release, check_mode)
        changes.refuse_edits(asked.overwrite_edits)
        obstacles.refuse_server(slot, release.server, secret_env, service.installed)
        obstacles.refuse_opening(slot, service.installed, secret_env, asked.allow_unauthenticated)
        reasons = todo.restart_reasons(slot, changes, release, secret_env, seen)
        if reasons:
            obstacles.refuse_switch(slot, changes, asked.force)
        if not check_mode:
            at = (slot.state["commit"], changes.fingerprint())
            staged.save(
                slot, Staged(Intent.ROLLBACK, release, *at, asked.overwrite_edits, asked.force, as_of=asked.as_of)
            )
        prepared = todo.prepared(slot, release, secret_env, seen, reasons, [])
        return replace(prepared, changes=report.summary(changes, with_diff=False)["changes"])


def stage_rejoin(visit: Visit, intent: Intent) -> Prepared:
    """For when another rank of its replica restarts."""
    with visit.slot() as slot, visit.store.blobs() as blobs:
        seen = snapshot.take(slot, visit.patience)
        if slot.service.release is None:
            return todo.nothing(slot, seen)
        if intent is Intent.REVERT and slot.service.release != slot.service.last_good:
            raise FleetError(f"Another run has started release {slot.service.release} here. Deploy again.")
        release = checks.judged(slot, slot.service.release)
        changes = Changes(Survey(visit.store, slot.state, SERVICE), release.roots, blobs)
        entry = Staged(intent, release, slot.state["commit"], changes.fingerprint(), overwrite_edits=False)
        # One that was only to be verified keeps what it was staged with. It needs no trial, having run here.
        staged.save(slot, replace(staged.peek(slot, release.id, intent) or entry, rehearsed=True, self_tested=True))
        return todo.prepared(slot, release, visit.secrets, seen, [REJOINS], [])
