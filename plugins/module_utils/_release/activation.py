"""Stop, commit and start: one locked operation, which outlives its SSH session."""

from __future__ import annotations

import time
from typing import Any, Mapping

from .._base import detached
from .._base.errors import FleetError, refuse
from .._health import draining
from .._patch.changes import Changes, base_changes
from .._patch.session import settle
from .._patch.survey import SERVICE, Survey
from .._service import accounts, launcher_files, ports, records, secrets
from .._service.managers import manager_of
from .._service.records import Release, Server, service_of
from .._store import releases
from .._store.blobs import Blobs
from .._store.records import State
from .._store.store import Store
from . import found, history, rehearsal, remaining, staged


def activate(store: Store, options: Mapping[str, Any], secret_env: Mapping[str, str]) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        with store.locked(create=False), store.blobs() as blobs:
            settle(store, read_only=False)
            return _activate(store, blobs, options, secret_env)

    return detached.run(work)


def _activate(store: Store, blobs: Blobs, options: Mapping[str, Any], secret_env: Mapping[str, str]) -> dict[str, Any]:
    pending = staged.load(store, options["release"])
    release: Release = releases.load(store, pending["release"])
    release["roots"], server = pending["roots"], release["server"]
    changes = _changes(store, blobs, pending, release)
    if not pending["healing"]:
        _refuse_if_changed(changes, pending, release)
    if pending["request"] and found.is_needed(changes.survey, pending["legacy"]):
        found.record(changes, release, pending["legacy"])
        changes = _changes(store, blobs, pending, release)
    state = changes.survey.state
    service = service_of(state)

    if pending["healing"] and server and server["manager"] != "legacy":
        secret_env = _secrets_for_healing(store, server, secret_env, same_release=service["release"] == release["id"])
    warnings = [] if pending["healing"] else drain(store, state, options["drain_timeout"])
    began = time.monotonic()
    if service["phase"] not in (records.COMMITTED, records.STARTED):  # those say that it was never verified
        service["phase"] = records.DRAINED
        store.save(state)
    stop(store, state, successor=server)
    stopped = time.monotonic()

    if not pending["self_tested"] and not (server and server["manager"] == "baked"):
        rehearsal.run_deferred_self_tests(changes, pending, release, options["timeout"])
    if server:
        _install(store, state, server, secret_env)
    service["release"] = release["id"]
    service["phase"] = records.COMMITTED if server else records.STOPPED
    service["started_at"] = time.time()
    if pending["as_of"] is None:  # a rollback that dies must find the same deploy to undo when it is run again
        attempt = records.Deploy(label=options["label"], time=options["time"], release=release["id"], undone=False)
        service["attempt"] = attempt if release["id"] != service["last_good"] else None
    committing = time.monotonic()
    kept = changes.commit()
    seconds = {"stop": stopped - began, "commit": time.monotonic() - committing}

    if server is None or server["manager"] == "baked":
        staged.clear(store)
        if pending["request"]:
            history.collect(store, state, pending["request"]["keep_releases"])
        return {"changed": True, "pid": None, "kept": kept, "warnings": warnings}
    manager = manager_of(store, server)
    manager.start()
    main = manager.main()
    service["phase"] = records.STARTED
    store.save(state)
    seconds["total"] = time.monotonic() - began
    return {"changed": True, "pid": main and main.pid, "kept": kept, "warnings": warnings, "seconds": seconds}


def _changes(store: Store, blobs: Blobs, pending: staged.Staged, release: Release) -> Changes:
    return Changes(Survey(store, store.load(), SERVICE, pending["adopted"]), release["roots"], blobs)


def _secrets_for_healing(
    store: Store, server: Server, todays: Mapping[str, str], same_release: bool
) -> Mapping[str, str]:
    """Today's, unless they are all that the failed deploy changed, or would leave the old server open."""
    verified = secrets.last_verified(store)
    return verified if same_release or ports.is_exposed(server, todays) else todays


def _refuse_if_changed(changes: Changes, pending: staged.Staged, release: Release) -> None:
    if not pending["rehearsed"]:
        raise FleetError(f"Release {release['id']} has not been rehearsed, so it is not started. Run the whole deploy.")
    problems = base_changes(changes.survey, release["roots"])
    if staged.observe(changes) != pending["node_state"]:
        problems.append("Managed files are not as they were.")
    refuse("The node has changed since the release was staged, so nothing was stopped. Run again:", problems)
    changes.refuse_edits(pending["overwrite_edits"])
    remaining.refuse_obstacles(
        changes.survey.store, service_of(changes.survey.state), release["server"], pending["legacy"]
    )


def drain(store: Store, state: State, timeout: float) -> list[str]:
    old = service_of(state)["installed"]
    return draining.wait(old, timeout) if old and manager_of(store, old).is_running() else []


def stop(store: Store, state: State, successor: Server | None) -> None:
    """End whatever may be running, and uninstall it unless `successor` takes its place."""
    service = service_of(state)
    old = service["installed"]
    if old is None:
        return
    manager = manager_of(store, old)
    manager.stop()
    if not successor or (successor["manager"], successor["name"]) != (old["manager"], old["name"]):
        manager.uninstall()
        service["installed"] = None
        store.save(state)


def _install(store: Store, state: State, server: Server, secret_env: Mapping[str, str]) -> None:
    """Before the commit, so that a node that reboots in the middle of it runs the recovery."""
    service_of(state)["installed"] = server
    store.save(state)
    if server["manager"] == "legacy":
        secrets.save(store, secret_env, None)
        return
    account = accounts.prepare(store, server)
    accounts.give_folders(store, account)
    launcher_files.install(store, server["argv"][0])
    if server["manager"] != "baked":  # an image gets its secrets when it runs
        ports.refuse_exposure(server, secret_env)
        secrets.save(store, secret_env, account[:2] if account else None)
    manager_of(store, server).install()
