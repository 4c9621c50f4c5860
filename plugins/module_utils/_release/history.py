"""A node's phases and past deploys. Only a verified release becomes the last good one."""

from __future__ import annotations

from typing import Any, Mapping

from .._base.errors import FleetError
from .._patch.survey import SERVICE
from .._service import records, secrets
from .._service.records import Service, service_of
from .._store import releases
from .._store.records import State
from .._store.store import Store
from . import staged
from .assembly import kernel_cache

MAX_DEPLOYS = 200


def release_as_of(service: Service, when: float) -> str:
    """A deploy that was undone counts only if it is the one asked for."""
    past = [each for each in service["history"] if each["time"] == when or (each["time"] < when and not each["undone"])]
    if not past:
        raise FleetError(
            "This node has no verified release from that time. Leave it out with --limit, or deploy to it."
        )
    return past[-1]["release"]


def standing(service: Service) -> list[records.Deploy]:
    return [deploy for deploy in service["history"] if not deploy["undone"]]


def latest(service: Service) -> records.Deploy | None:
    """The last deploy that this node took, or began to."""
    return service["attempt"] or next(reversed(standing(service)), None)


def undo_after(service: Service, when: float) -> None:
    for deploy in service["history"]:
        if deploy["time"] >= when:
            deploy["undone"] = deploy["time"] > when


def collect(store: Store, state: State, count: int) -> None:
    """Keep the latest `count` releases, and the staged, committed and last good ones."""
    service, pending = service_of(state), staged.peek(store)
    recent = list(dict.fromkeys(deploy["release"] for deploy in reversed(service["history"])))[:count]
    releases.collect(
        store, state, SERVICE, {*recent, service["release"], service["last_good"], pending and pending["release"]}
    )
    kept = (releases.load(store, release_id) for release_id in releases.stored(store))
    kernel_cache(store).collect({key for release in kept for key in release.get("kernels", [])})


def _expect(service: Service, release_id: str, *phases: str) -> None:
    if service["release"] != release_id or service["phase"] not in phases:
        raise FleetError(
            f"Release {release_id} was to be {phases[0]} here, and release {service['release']} is "
            f"{service['phase']}. Is another deploy running?"
        )


def mark_draining(store: Store) -> dict[str, Any]:
    """Recorded before the user's hook takes the node out of a balancer, so that a later run puts it back."""
    with store.locked(create=False):
        state = store.load()
        service = service_of(state)
        if service["phase"] in (records.IN_SERVICE, records.VERIFIED):
            service["phase"] = records.DRAINING
            store.save(state)
    return {"changed": True}


def mark_verified(store: Store, options: Mapping[str, Any]) -> dict[str, Any]:
    release_id = options["release"]
    with store.locked(create=False):
        state, pending = store.load(), staged.peek_for(store, release_id)
        service = service_of(state)
        running = (records.STARTED, records.COMMITTED, records.DRAINING, records.DRAINED, records.VERIFIED)
        _expect(service, release_id, *running, records.IN_SERVICE)
        is_deploy = pending is None or pending["request"] is not None
        if is_deploy:
            committed = {path: root for path, root in state["roots"].items() if root["owner"] == SERVICE}
            roots = {path: {**root, "folders": {}} for path, root in committed.items()}
            releases.save(store, {**releases.load(store, release_id), "roots": roots})
        if is_deploy and [deploy["release"] for deploy in standing(service)][-1:] != [release_id]:
            deploy = records.Deploy(label=options["label"], time=options["time"], release=release_id, undone=False)
            service["history"] = [*service["history"], deploy][-MAX_DEPLOYS:]
        if options["speed"] and not (pending and pending["healing"]):
            service["speeds"][release_id] = options["speed"]
        stored = releases.stored(store)
        service["speeds"] = {known: speed for known, speed in service["speeds"].items() if known in stored}
        service["last_good"], service["phase"] = release_id, records.VERIFIED
        store.save(state)
        secrets.confirm(store)
    return {"changed": True}


def mark_in_service(store: Store, options: Mapping[str, Any]) -> dict[str, Any]:
    with store.locked(create=False):
        state, pending = store.load(), staged.peek_for(store, options["release"])
        service = service_of(state)
        _expect(service, options["release"], records.VERIFIED)
        if pending and pending["as_of"] is not None:
            undo_after(service, pending["as_of"])
        service["phase"], service["attempt"] = records.IN_SERVICE, None
        store.save(state)
        if pending:
            staged.clear(store)
        if pending and pending["request"]:  # after a failure, its sources and kernels stay for the next try
            collect(store, state, pending["request"]["keep_releases"])
    return {"changed": True}
