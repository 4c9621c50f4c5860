"""Stages a restart of the release that a node has, for when another rank of its replica restarts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from .._base.errors import FleetError
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._records.service import Intent
from .._slot import holder, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged
from .._store.store import Store
from .._verify import checks, snapshot
from .._verify.snapshot import Patience
from . import todo

REASON = "its replica restarts"


def stage_rejoin(
    store: Store, intent: Intent, secret_env: Mapping[str, str], patience: Patience, run: Run
) -> dict[str, Any]:
    with Slot.locked(store) as slot, store.blobs() as blobs:
        holder.refuse_if_held(store, run)
        if slot.service.release is None:
            return todo.nothing(slot, snapshot.take(slot, patience)).result()
        if intent is Intent.REVERT and slot.service.release != slot.service.last_good:
            raise FleetError(f"Another run has started release {slot.service.release} here. Deploy again.")
        release = checks.judged(slot, slot.service.release)
        changes = Changes(Survey(store, slot.state, SERVICE), release.roots, blobs)
        entry = Staged(intent, release, slot.state["commit"], changes.fingerprint(), overwrite_edits=False)
        # One that was only to be verified keeps what it was staged with. It needs no trial, having run here.
        staged.save(slot, replace(staged.peek(slot, release.id, intent) or entry, rehearsed=True, self_tested=True))
        return todo.prepared(slot, release, secret_env, snapshot.take(slot, patience), [REASON], []).result()
