"""Stages a release that the node has served before: for a rollback, or after a failure."""

from __future__ import annotations

from typing import Any, Mapping

from .._base.errors import FleetError, refuse
from .._patch import report
from .._patch.changes import Changes, base_changes
from .._patch.session import settle
from .._patch.survey import SERVICE, Survey
from .._service import ports, records, secrets
from .._service.records import Release, service_of
from .._store import releases
from .._store.store import Store
from . import describe, found, history, remaining, staged


def stage_earlier(
    store: Store, options: Mapping[str, Any], secret_env: Mapping[str, str], check_mode: bool
) -> dict[str, Any]:
    """Stage what the node served at the time `as_of`."""
    with store.locked(create=False), store.blobs() as blobs:
        settle(store, check_mode)
        survey = Survey(store, store.load(), SERVICE)
        service = service_of(survey.state)
        release: Release = releases.load(store, history.release_as_of(service, options["as_of"]))
        if release["id"] == service["release"] and service["phase"] in (records.IN_SERVICE, records.STOPPED):
            if not check_mode:
                history.undo_after(service, options["as_of"])
                store.save(survey.state)
            return {**remaining.summary(service, release, [], []), "changes": []}
        server = release["server"]
        if server is None:
            raise FleetError("This node served nothing before that deploy. Leave it out with --limit, or run remove.")
        problems = base_changes(survey, release["roots"])
        if server["model_id"] and describe.model_id(server["model"]) != server["model_id"]:
            problems.append(f"The model {server['model']} has changed or is gone.")
        refuse(
            f"Release {release['id']} cannot be served again, so nothing was stopped. Deploy its packs anew:", problems
        )
        changes = Changes(survey, release["roots"], blobs)
        changes.refuse_edits(options["overwrite_edits"])
        if server["manager"] != "legacy":
            ports.refuse_exposure(server, secret_env)
        remaining.refuse_obstacles(store, service, server, None)
        result = remaining.summary(
            service, release, remaining.restart_reasons(changes, release, secret_env, force=False), []
        )
        if not check_mode:
            record = staged.new(changes, release, proven=True, overwrite_edits=options["overwrite_edits"])
            staged.save(store, {**record, "as_of": options["as_of"]})
        return {**result, **report.summary(changes, with_diff=False)}


def stage_last_good(store: Store, failed: str, secret_env: Mapping[str, str]) -> dict[str, Any]:
    """After release `failed` has failed, at whatever point: stage the way back."""
    with store.locked(create=False), store.blobs() as blobs:
        settle(store, read_only=False)
        survey = Survey(store, store.load(), SERVICE)
        service = service_of(survey.state)
        pending = staged.peek(store)
        if pending and failed != pending["release"] == service["release"] != service["last_good"]:
            raise FleetError(f"Another run has started release {pending['release']} here, so the node is left to it.")
        if service["last_good"] is None:
            if not (pending and pending["legacy"]):
                return {"changed": False, "release": None, "todo": []}
            # The user's server was not touched, but a hook may have taken it out of service.
            adopting = Survey(store, survey.state, SERVICE, pending["adopted"])
            found.record(Changes(adopting, {}, blobs), releases.load(store, pending["release"]), pending["legacy"])
        release: Release = releases.load(store, str(service["last_good"]))
        refuse(f"Release {release['id']} no longer fits the vendor's files:", base_changes(survey, release["roots"]))
        changes = Changes(survey, release["roots"], blobs)
        untouched = (
            service["release"] == release["id"]
            and service["phase"] not in (records.COMMITTED, records.STARTED)
            and remaining.is_running(store, service)
        )
        if untouched and release["server"] and release["server"]["manager"] == "legacy":
            secrets.save(store, secret_env, None)  # verify takes the key from there
        staged.save(store, {**staged.new(changes, release, proven=True, overwrite_edits=True), "healing": True})
        todo = ["start"] * (not untouched) + ["verify"] * (release["server"] is not None)
        return {"changed": not untouched, "release": release["id"], "todo": todo}
