"""After a failure, at whatever point: stages what takes the node back to its last good release."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from .._base.errors import refuse
from .._files.changes import Changes, base_changes
from .._files.survey import SERVICE, Survey
from .._records.calls import Cause, Revert
from .._records.phases import Phase
from .._records.release import Release
from .._records.service import Intent
from .._slot import holder, reserve, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged, TakesBack
from .._store.blobs import Blobs
from .._supervisor.registry import supervisor_of
from .._verify import snapshot
from .._verify.snapshot import Health, Snapshot
from . import as_found, models, status, todo
from .todo import Prepared
from .visit import Visit


def stage_revert(visit: Visit, asked: Revert) -> Prepared:
    store, run = visit.store, visit.run
    with Slot.locked(store) as slot, store.blobs() as blobs:
        if not (_is_ours(slot, asked, run) and _has_last_good(slot, asked, blobs)):
            return replace(todo.nothing(slot, status.look(visit)), release=slot.service.last_good)
        if stop := slot.service.stop or asked.stop:  # a start has failed. The next commits the last good release.
            slot.keep_down(stop)
            return todo.nothing(slot, status.look(visit))
        seen = snapshot.take(slot, visit.patience)
        service = slot.service
        is_sound = (
            seen.health is Health.ANSWERS and service.release == service.last_good and not slot.phase.is_unverified
        )
        has_begun = slot.phase is Phase.DRAINED or slot.phase.is_unverified or slot.is_within(asked.act)
        if not (is_sound or has_begun or asked.cause is not Cause.STEP):  # it was ill before the run, and is untouched
            return todo.nothing(slot, seen)

        rejects = asked.cause is not Cause.STEP or not is_sound
        checkpoint = slot.before(asked.act) if rejects else None
        if checkpoint and checkpoint.is_settled and asked.cause is not Cause.UNDO:
            checkpoint = None
        target = checkpoint or service
        release = slot.release(str(target.last_good), target.records)
        is_earlier = asked.was_in_service or not holder.is_last(store, run)
        if is_sound and release.server is None and checkpoint and (checkpoint.is_settled or is_earlier):
            return todo.nothing(slot, seen)  # an earlier run's first deploy is never undone
        changes = Changes(Survey(store, slot.state, SERVICE), release.roots, blobs)
        refuse(f"Release {release.id} no longer fits the vendor's files:", base_changes(changes.survey, release.roots))
        secret_env = secrets_for(slot, release, visit.secrets, rejects)
        by_hand = release.server is not None and not supervisor_of(store, release.server).runs_launcher
        is_there = checkpoint is None and (by_hand or secret_env == secrets.load(store))
        stays = is_sound and is_there and asked.cause is not Cause.SERVER
        if not is_sound:
            if slot.supervisor:
                slot.supervisor.stop()
            reserve.use(slot)
            seen = replace(seen, health=Health.DOWN, pid=None, start=None)
        elif stays and by_hand:
            secrets.save(store, secret_env, None)  # verify takes the key from there
        visit.take()
        entry = Staged(Intent.REVERT, release, slot.state["commit"], changes.fingerprint(), overwrite_edits=True)
        takes_back = TakesBack(act=checkpoint is not None, secrets=rejects and not stays)
        staged.save(slot, replace(entry, takes_back=takes_back, urgent=not is_sound))
        return _prepared(slot, release, secret_env, seen, stays)


def secrets_at_switch(slot: Slot, entry: Staged, todays: Mapping[str, str]) -> Mapping[str, str]:
    if entry.intent is Intent.DEPLOY or entry.takes_secrets:
        return todays
    verified = secrets_for(slot, entry.release, todays, entry.takes_back.secrets)
    return secrets.without_other_keys(todays, verified) if entry.intent is Intent.ROLLBACK else verified


def secrets_for(slot: Slot, release: Release, todays: Mapping[str, str], rejects: bool) -> Mapping[str, str]:
    """The ones that it was verified with, since today's may be what failed. Of a hand-started server we hold none."""
    if release.server and not supervisor_of(slot.store, release.server).runs_launcher:
        return todays or secrets.load(slot.store)
    return secrets.last_verified(slot.store, before_this_run=rejects)


def _is_ours(slot: Slot, asked: Revert, run: Run) -> bool:
    """A run takes back only its own act. That may have reached this node in an earlier run."""
    has_it = slot.before(asked.act) is not None or slot.is_within(asked.act)
    if not (holder.is_last(slot.store, run) or (asked.cause is Cause.UNDO and has_it)):
        return False
    holder.refuse_if_held(slot.store, run)
    return True


def _has_last_good(slot: Slot, asked: Revert, blobs: Blobs) -> bool:
    """A hand-started server becomes one: it was not touched, but a hook may have taken it out of service."""
    entry = staged.peek(slot, asked.failed, Intent.DEPLOY) if slot.service.last_good is None else None
    if entry and entry.hand_started:
        adopting = Survey(slot.store, slot.state, SERVICE, entry.adopted)
        as_found.record(slot, Changes(adopting, {}, blobs), entry.release, entry.hand_started)
    return slot.service.last_good is not None


def _prepared(slot: Slot, release: Release, secret_env: Mapping[str, str], seen: Snapshot, stays: bool) -> Prepared:
    prepared = todo.prepared(slot, release, secret_env, seen, [] if stays else ["failed"], [])
    if stays or not models.reverts_to_other_model(slot, release):
        return prepared
    model = release.server and release.server.model
    note = f"The model {model} has changed since that release, or a flag's file has, and is served as it is now."
    return replace(prepared, notes=[note])
