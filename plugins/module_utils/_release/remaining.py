"""What remains to be done for a release, and what is in its way. Always read from the node."""

from __future__ import annotations

from typing import Any, Mapping

from .._patch.changes import Changes
from .._service import ports, records, secrets
from .._service.managers import manager_of
from .._service.records import Release, Server, Service, service_of
from .._store.store import Store


def is_running(store: Store, service: Service) -> bool:
    return bool(service["installed"] and manager_of(store, service["installed"]).is_running())


def refuse_obstacles(store: Store, service: Service, server: Server | None, legacy: Server | None) -> None:
    """What would keep `server` from starting, found while the old one still runs."""
    if server is None or server["manager"] in ("baked", "legacy"):
        return
    manager_of(store, server).check()
    ports.can_bind(server["host"], server["port"])  # refuses an address that the node lacks
    old = legacy or service["installed"]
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


def summary(service: Service, release: Release, reasons: list[str], prepare: list[str]) -> dict[str, Any]:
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
