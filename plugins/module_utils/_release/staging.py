"""Stages a new release or an earlier one, and reads from the node what remains to be done."""

from __future__ import annotations

from typing import Any, Mapping

from .._base.errors import FleetError, refuse
from .._patch import report
from .._patch.changes import Changes, base_changes
from .._patch.session import settle
from .._patch.survey import SERVICE, Survey
from .._service import ports, records, secrets
from .._service.managers import manager_of
from .._service.records import Release, Server, Service, service_of
from .._store import releases
from .._store.store import Store
from . import describe, history, staged
from .assembly import Assembly, assemble, kernel_cache


def is_running(store: Store, service: Service) -> bool:
    return bool(service["installed"] and manager_of(store, service["installed"]).is_running())


def refuse_obstacles(store: Store, service: Service, server: Server | None, legacy: Server | None) -> None:
    """What would keep `server` from starting, found while the old one still runs."""
    if server is None or server["manager"] in ("baked", "legacy"):
        return
    manager_of(store, server).check()
    ports.can_bind(server["host"], server["port"])  # refuses an address that the node lacks
    old = service["installed"] or legacy
    if not (old and old["manager"] == "legacy" and old["port"] == server["port"]):
        ports.refuse_strays(server["host"], server["port"], manager_of(store, old).members() if old else [])


def restart_reasons(changes: Changes, release: Release, secret_env: Mapping[str, str], force: bool) -> list[str]:
    store, service, server = changes.survey.store, service_of(changes.survey.state), release["server"]
    if service["release"] != release["id"]:
        return ["new release"]
    reasons = {"files drifted": changes.is_needed, "forced": force}
    if server and server["manager"] != "baked":
        reasons["secrets changed"] = server["manager"] != "legacy" and secrets.load(store) != secret_env
        reasons["unit changed"] = service["installed"] != server or not manager_of(store, server).is_installed()
        reasons["not running"] = not is_running(store, service)
    elif server is None:
        reasons["still running"] = service["installed"] is not None
    return [reason for reason, holds in reasons.items() if holds]


def _result(service: Service, release: Release, reasons: list[str], prepare: list[str]) -> dict[str, Any]:
    serves = release["server"] is not None and release["server"]["manager"] != "baked"
    todo = [*prepare, "start"] if reasons else []
    if serves and (reasons or service["phase"] != records.IN_SERVICE):
        todo.append("verify")
    return {
        "changed": bool(todo),
        "release": release["id"],
        "previous": service["release"],
        "kind": release["kind"],
        "todo": todo,
        "reasons": reasons or [f"an earlier run ended at '{service['phase']}'"] * bool(todo),
    }


def stage(
    request: Mapping[str, Any], secret_env: Mapping[str, str], check_mode: bool, with_diff: bool
) -> dict[str, Any]:
    with assemble(request, check_mode) as assembly:
        release, changes, survey = assembly.release, assembly.changes, assembly.session.survey
        store, service, server = survey.store, service_of(survey.state), release["server"]
        changes.refuse_edits(request["overwrite_edits"])
        legacy = None if service["last_good"] else describe.legacy_server(request, server)
        if server and server["manager"] != "baked":
            ports.refuse_exposure(server, secret_env)
        refuse_obstacles(store, service, server, legacy)

        reasons = restart_reasons(changes, release, secret_env, request["force"])
        if assembly.unbuilt and not reasons:
            reasons = ["kernel cache lost"]
        proven = release["id"] == service["last_good"] and not (assembly.unbuilt or changes.files)
        result = _result(service, release, reasons, ["build"] * bool(assembly.unbuilt) + ["rehearse"] * (not proven))
        result.update(report.summary(changes, with_diff), is_new=True, **_kernels(assembly))
        if not check_mode and result["todo"]:
            earlier = staged.peek(store)
            result["changed"] = earlier is None or earlier["release"] != release["id"]
            assembly.store()
            inputs = {**request, "archive": None}
            staged.save(store, _record(changes, release, proven, inputs, assembly, legacy))
            history.collect(store, survey.state, request["keep_releases"])
        elif not check_mode:
            staged.clear(store)
            assembly.store()  # a pack's commit, or a source, may be new although the result is not
        return result


def _kernels(assembly: Assembly) -> dict[str, Any]:
    cache = kernel_cache(assembly.session.survey.store)
    return {
        "kernels": [
            {"name": planned["name"], "key": planned["key"], "built": planned not in assembly.unbuilt}
            for planned in assembly.kernels
        ],
        "cached": cache.keys(),
        "left_out": assembly.left_out,
    }


def _record(
    changes: Changes,
    release: Release,
    proven: bool,
    request: Mapping[str, Any] | None = None,
    assembly: Assembly | None = None,
    legacy: Server | None = None,
) -> staged.Staged:
    return staged.Staged(
        release=release["id"],
        request=request,
        kernels=assembly.kernels if assembly else [],
        adopted=changes.survey.adopted,
        legacy=legacy,
        overwrite_edits=bool(request and request["overwrite_edits"]),
        node_state=staged.observe(changes),
        rehearsed=proven,
        self_tested=proven,
        as_of=None,
        healing=False,
    )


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
            return {**_result(service, release, [], []), "changes": []}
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
        refuse_obstacles(store, service, server, None)
        result = _result(service, release, restart_reasons(changes, release, secret_env, force=False), [])
        if not check_mode:
            record = _record(changes, release, proven=True)
            staged.save(store, {**record, "as_of": options["as_of"], "overwrite_edits": options["overwrite_edits"]})
        return {**result, **report.summary(changes, with_diff=False)}


def stage_last_good(store: Store, failed: str) -> dict[str, Any]:
    """After release `failed` has failed, at whatever point: stage the way back."""
    with store.locked(create=False), store.blobs() as blobs:
        settle(store, read_only=False)
        survey = Survey(store, store.load(), SERVICE)
        service = service_of(survey.state)
        pending = staged.peek(store)
        if pending and pending["release"] != failed:
            raise FleetError(f"Another run has staged release {pending['release']} here, so the node is left to it.")
        if service["last_good"] is None:
            return {"changed": False, "release": None, "todo": []}
        release: Release = releases.load(store, service["last_good"])
        refuse(f"Release {release['id']} no longer fits the vendor's files:", base_changes(survey, release["roots"]))
        changes = Changes(survey, release["roots"], blobs)
        untouched = (
            service["release"] == release["id"]
            and service["phase"] not in (records.COMMITTED, records.STARTED)
            and is_running(store, service)
        )
        staged.save(store, {**_record(changes, release, proven=True), "healing": True, "overwrite_edits": True})
        todo = ["start"] * (not untouched) + ["verify"] * (release["server"] is not None)
        return {"changed": not untouched, "release": release["id"], "todo": todo}
