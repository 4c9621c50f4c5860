"""Stages a release that the node has served: an earlier one for a rollback, or its own for a restart."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from .._base.errors import FleetError
from .._files import report
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._records.calls import Allowed, Expected, Rollback
from .._records.phases import Phase
from .._records.release import Release
from .._records.service import Intent
from .._slot import history, holder, secrets, staged
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._verify import checks, snapshot
from .._verify.snapshot import Health, Snapshot
from . import models, obstacles, revert, status, todo
from .todo import Prepared
from .visit import Visit

REJOINS = "its replica restarts"


def stage_rollback(visit: Visit, asked: Rollback) -> Prepared:
    with visit.slot() as slot:
        if asked.commit not in (None, slot.state["commit"]):
            name = holder.last_name(visit.store)
            raise FleetError(f"{name} has just changed this node, so it was not touched. Run again.")
        service, seen = slot.service, snapshot.take(slot, visit.patience)
        if service.stop:
            return todo.nothing(slot, seen)
        release = slot.release(history.release_as_of(service.history, asked.as_of))
        is_at_rest = slot.phase is Phase.STOPPED or (slot.phase is Phase.IN_SERVICE and seen.health is Health.ANSWERS)
        if release.id == service.release and is_at_rest and not (service.attempt or service.on_other_model):
            if not (visit.check_mode or asked.rehearse_only):
                slot.roll_back_in_place(asked.as_of, asked.act)
            return replace(todo.nothing(slot, seen), kind=release.kind)
        if release.server is None:
            raise FleetError("This node served nothing before that deploy. Leave it out with --limit, or run remove.")
        obstacles.refuse_open_original(slot, release, asked.allowed.unauthenticated)
        entry = replace(_entry(slot, Intent.ROLLBACK, release, asked.allowed), as_of=asked.as_of)
        if {*secrets.keys(visit.secrets)} - {*secrets.keys(revert.secrets_at_switch(slot, entry, visit.secrets))}:
            visit.said.notes.append("vllm_api_key lists a key that this server lacks. Only a deploy adds one")
        prepared = _stage(visit, slot, entry, seen, asked.allowed)
    if not (visit.check_mode or asked.rehearse_only):
        models.read_ahead(release)
    return prepared


def stage_restart(visit: Visit, expected: Expected, is_start: bool, allowed: Allowed) -> Prepared:
    """A start ends a stop, and leaves a server alone that is well. A restart does the opposite."""
    roots = status.roots_if_new(visit, expected)
    with visit.slot() as slot:
        status.refuse_other_state(slot, roots)
        service, found = slot.service, status.standing(visit)
        seen, stop = found.snapshot, service.stop
        is_well = seen.is_available and not service.attempt
        if (is_well if is_start else stop) or (seen.health is Health.NO_SERVER and not stop):
            return found
        release = slot.release(str(service.last_good))
        if stop and release.server is None:
            raise FleetError("No release was ever verified here. Deploy with vllm_start_stopped=true.")
        if not stop and (slot.unfinished or service.release != service.last_good):
            raise FleetError("An earlier run has not finished here, so nothing was stopped. Deploy, or roll back.")
        entry = replace(_entry(slot, Intent.RESTART, release, allowed), takes_secrets=is_start)
        try:
            return _stage(visit, slot, entry, seen, allowed, [] if is_start else ["restarted"])
        except FleetError as error:
            way_on = "\nIt stays stopped. A deploy reaches it only with vllm_start_stopped=true." if stop else ""
            raise FleetError(f"{error}{way_on}", **error.details) from error


def _entry(slot: Slot, intent: Intent, release: Release, allowed: Allowed) -> Staged:
    return Staged(intent, release, slot.state["commit"], "", allowed.overwrite_edits, allowed.force)


def _stage(
    visit: Visit,
    slot: Slot,
    entry: Staged,
    seen: Snapshot,
    allowed: Allowed,
    anyway: Sequence[str] = (),
) -> Prepared:
    """`anyway` is a reason to restart a server that needs no restart."""
    release, installed = entry.release, slot.service.installed
    secret_env = revert.secrets_at_switch(slot, entry, visit.secrets)
    with visit.store.blobs() as blobs:
        changes = Changes(Survey(visit.store, slot.state, SERVICE), release.roots, blobs)
        obstacles.refuse_release(changes, release, visit.check_mode)
        changes.refuse_edits(allowed.overwrite_edits)
        obstacles.refuse_server(slot, release.server, secret_env, installed)
        obstacles.refuse_opening(slot, installed, secret_env, allowed.unauthenticated)
        reasons = todo.restart_reasons(slot, changes, release, secret_env, seen) or [*anyway]
        if reasons:
            obstacles.refuse_switch(slot, changes, allowed.force)
        if not visit.check_mode:
            staged.save(slot, replace(entry, fingerprint=changes.fingerprint()))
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
