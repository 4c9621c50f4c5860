"""Stop, commit and start: one locked operation for every intent, which outlives its SSH session."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Mapping, Optional

from .._base import detached, ports, processes
from .._base.errors import FleetError, refuse
from .._engine.traits import API_KEY
from .._files.changes import Changes, base_changes
from .._files.survey import SERVICE, Survey
from .._launcher import draining, launcher_files
from .._records.phases import Phase
from .._records.release import Release, Server
from .._records.service import Act, Attempt, Intent
from .._slot import holder, reserve, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._slot.staged import Staged, TakesBack
from .._store import releases
from .._store.blobs import Blobs
from .._store.store import LOCK_TIMEOUT, Store
from .._supervisor import accounts
from .._supervisor.registry import serves
from .._verify import baseline
from .._verify.snapshot import Patience
from . import as_found, models, obstacles, rehearsal, retention, revert


@dataclass(frozen=True)
class Switch:
    release: str
    act: Act
    intent: Optional[Intent] = None  # by default, that of the latest staging
    restarts: bool = True  # False only takes up a server that runs the release already
    drain_timeout: float = 0
    request_timeout: float = Patience.request_timeout
    self_test_timeout: float = 600
    token: str = ""
    baseline_timeout: float = 120  # for asking an old server whose answers are not known. 0 does not ask.
    only_stops: bool = False  # a head stops before the other ranks switch, and a further call does the rest


def leave(store: Store, asked: Switch | None, run: Run | None) -> dict[str, Any]:
    """Take the node, and note that it leaves service. For a switch, only if another run has not overtaken it."""
    with Slot.locked(store) as slot:
        holder.refuse_if_held(store, run)
        if asked:
            staged.load(slot, asked.release, asked.intent)
        if store.exists:
            holder.take(store, run)
            slot.leave()
    return {"changed": True}


def switch(store: Store, asked: Switch, secret_env: Mapping[str, str], run: Run | None) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        holder.refuse_if_held(store, run)
        with store.locked(create=False, timeout=asked.drain_timeout + LOCK_TIMEOUT):
            pass  # the same call, whose connection was lost, may still be draining
        with Slot.locked(store) as slot, store.blobs() as blobs:
            holder.refuse_if_held(store, run)
            if _is_repeated(slot, asked):
                return {"changed": True, "pid": None, "kept": []}
            entry = staged.load(slot, asked.release, asked.intent)
            holder.take(store, run)
            with holder.attending(store, run):
                if asked.restarts:
                    return _restart(slot, blobs, entry, asked, secret_env)
                begin(slot, entry, asked)
                return {"changed": True, "pid": None, "kept": []}

    return detached.run(work)


def _is_repeated(slot: Slot, asked: Switch) -> bool:
    """The same call, whose answer was lost with its connection."""
    attempt = slot.service.attempt
    is_same = bool(asked.token and attempt and attempt.token == asked.token)
    return is_same and slot.phase is Phase.STARTED and staged.peek(slot, asked.release) is None


def begin(slot: Slot, entry: Staged, asked: Switch) -> None:
    attempt = Attempt(
        entry.intent,
        asked.act.id,
        entry.release.id,
        releases.save(slot.store, entry.release),
        as_of=entry.as_of,
        keep_releases=entry.request.keep_releases if entry.request else None,
        token=asked.token,
    )
    if entry.takes_back.secrets:
        secrets.take_back(slot.store)
    elif entry.intent is not Intent.REVERT:
        secrets.forget_previous(slot.store)
    slot.begin(attempt, asked.act, entry.marks, rejects=entry.takes_back.act)


def _restart(slot: Slot, blobs: Blobs, entry: Staged, asked: Switch, secret_env: Mapping[str, str]) -> dict[str, Any]:
    release, server = entry.release, entry.release.server
    if entry.intent is Intent.REVERT:
        secret_env = revert.secrets_for(slot, release, secret_env, entry.takes_back.secrets)
    changes = _changes(slot, blobs, entry)
    if not entry.urgent:
        _check(slot, changes, entry, secret_env)
    if entry.intent is Intent.DEPLOY and as_found.is_needed(slot, changes.survey, entry.hand_started):
        as_found.record(slot, changes, release, entry.hand_started)
        changes = _changes(slot, blobs, entry)
    warnings = _ask_old_server(slot, entry, asked.baseline_timeout, secret_env)

    with drained(slot, asked.drain_timeout, asked.request_timeout, secret_env) as notes:
        began = time.monotonic()
        begin(slot, entry, asked)
        slot.stop(successor=server)
    result = {"changed": True, "pid": None, "warnings": warnings, "run_notes": notes}
    if asked.only_stops:
        rest = replace(entry, hand_started=None, takes_back=TakesBack(), urgent=True)
        staged.save(slot, replace(rest, commit=slot.state["commit"]))
        return result
    stopped = time.monotonic()
    if entry.request and not entry.self_tested and serves(server):
        with rehearsal.rehearsing(changes, entry.request.python, release, asked.self_test_timeout) as trial:
            for planned in entry.kernels:
                if planned["kernel"]["self_test"]:
                    trial.try_kernel(planned, self_test=True)
    if server:
        _install(slot, release, server, secret_env)
    committing = time.monotonic()
    on_other_model = entry.intent is Intent.REVERT and models.reverts_to_other_model(slot, release)
    result["kept"] = slot.commit(release, serves(server), changes.commit, on_other_model)
    seconds = {"stop": stopped - began, "commit": time.monotonic() - committing}
    if not serves(server):
        staged.drop(slot, release.id)
        if entry.request:
            retention.collect(slot, entry.request.keep_releases)
        return result
    slot.start(secret_env.get(API_KEY))
    main = slot.supervisor.main() if slot.supervisor else None
    return {**result, "pid": main and main.pid, "seconds": {**seconds, "total": time.monotonic() - began}}


def _changes(slot: Slot, blobs: Blobs, entry: Staged) -> Changes:
    return Changes(Survey(slot.store, slot.state, SERVICE, entry.adopted), entry.release.roots, blobs)


def _check(slot: Slot, changes: Changes, entry: Staged, secret_env: Mapping[str, str]) -> None:
    """All that staging has checked may have changed since."""
    release = entry.release
    if not entry.rehearsed:
        raise FleetError(f"Release {release.id} has not been rehearsed, so it is not started. Run the whole deploy.")
    problems = base_changes(changes.survey, release.roots)
    if changes.fingerprint() != entry.fingerprint:
        problems += [f"{drift.path} was {drift.kind}." for drift in changes.drift] or ["Files are not as they were."]
    refuse("The node has changed since the release was staged, so nothing was stopped. Run again:", problems)
    changes.refuse_edits(entry.overwrite_edits)
    obstacles.refuse_server(slot, release.server, secret_env, entry.hand_started or slot.service.installed)
    obstacles.refuse_release(changes, release)
    changes.store_contents(obstacles.refuse_switch(slot, changes, entry.force))
    if serves(release.server):
        accounts.prepare(slot.store, release.server)
        reserve.set_aside(slot, changes)


def _ask_old_server(slot: Slot, entry: Staged, timeout: float, secret_env: Mapping[str, str]) -> list[str]:
    """Returns warnings."""
    good, old = slot.service.last_good, slot.supervisor
    is_new = entry.intent is Intent.DEPLOY and entry.release.id != good and serves(entry.release.server)
    if not (timeout and is_new and old and good and good == slot.service.release) or baseline.load(slot.store, good):
        return []
    if not ports.listeners(old.server.host, old.server.port) or any(map(processes.is_frozen, old.members())):
        return []
    release, key = slot.release(good), _key_in_use(slot, secret_env)
    # It has no server if it only stands for the files of a vendor's upgrade.
    return baseline.ask_old_server(slot.store, release, old.server, key, timeout) if release.server else []


def _key_in_use(slot: Slot, secret_env: Mapping[str, str]) -> str | None:
    is_ours = slot.supervisor and slot.supervisor.runs_launcher
    return (secrets.load(slot.store) if is_ours else secret_env).get(API_KEY)


def drained(
    slot: Slot, timeout: float, request_timeout: float, secret_env: Mapping[str, str]
) -> ContextManager[list[str]]:
    """Stop the old server within this. It yields what the report is to say of requests that are cut."""
    old = slot.supervisor
    if old is None or old.server.is_headless or not old.is_running():
        return nullcontext([])
    members = old.members()
    if any(map(processes.is_frozen, members)):
        return nullcontext([])
    limits = draining.Limits(timeout, hang=old.server.hang_timeout or 2 * request_timeout)
    pids = [each.pid for each in members]
    return draining.drained(old.server, _key_in_use(slot, secret_env), slot.store.path("run"), pids, limits)


def _install(slot: Slot, release: Release, server: Server, secret_env: Mapping[str, str]) -> None:
    store, supervisor = slot.store, slot.install(server)
    account = accounts.prepare(store, server)
    if supervisor.runs_launcher:
        accounts.give_folders(store, account)
        launcher_files.install(store, server.argv[0])
    if supervisor.serves_here:
        owner = account[:2] if account else None
        secrets.save(store, secret_env, owner)
        secrets.close_records(store, owner)
    supervisor.install(release.paths())
