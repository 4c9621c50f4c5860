"""What earlier releases of the collection stored, as today's records. Only this and _operations/migration.py know it.

Records are migrated as they are read, and stay as they are on the disk until something changes them.
_operations/migration.py does what needs the server, or the content of its model.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Dict, Mapping, TypeVar

from .._base import digests, durable
from .._base.errors import FleetError
from . import codec
from .records import SERVICE_FORMAT
from .store import Store

TICK = 0.001  # the least distance between two deploys' times
WHOLE = ".whole"  # beside a model's copy, a link to the copy with all of that model's files
_ROUTER_MEMBERS, _ROUTER_SETTINGS = "members.json", "settings.json"
ROUTER_FILES = (_ROUTER_MEMBERS, _ROUTER_SETTINGS, "keeper.py", "runtimes", "wheels")
_T = TypeVar("_T")


def release(record: dict[str, Any]) -> dict[str, Any]:
    if record["format"] == SERVICE_FORMAT:
        return record
    server = record.get("server")
    migrated = {name: value for name, value in record.items() if name != "bare_id"}
    if isinstance(server, dict):
        migrated["server"] = _server(server)
        if server.get("model_id") and not record.get("contents"):
            migrated["shape"] = server["model_id"]
    return {**migrated, "format": SERVICE_FORMAT}


def has_shape(model: str, shape: str) -> bool:
    """All that the first release knew of a model: its configuration, and the names and sizes of its weights."""
    if not os.access(model, os.R_OK):
        return False
    if not os.path.isdir(model):
        return shape == digests.of_value(os.path.getsize(model))
    weights = [name for name in os.listdir(model) if name.endswith((".safetensors", ".bin", ".pt", ".gguf"))]
    sizes = {name: os.path.getsize(path) for name in weights if os.path.exists(path := os.path.join(model, name))}
    config = os.path.join(model, "config.json")
    has_config = os.path.isfile(config) and os.access(config, os.R_OK)
    return shape == digests.of_value([sizes, digests.of_file(config) if has_config else None])


def service(state: Mapping[str, Any]) -> Any:
    """One that is damaged stays as it is, for the codec to say how."""
    stored = state["service"]
    if state["format"] == SERVICE_FORMAT:
        return stored
    try:
        installed = stored["installed"] and _server(stored["installed"])
        return {**stored, "installed": installed, "history": _in_order(stored["history"]), "attempt": _attempt(stored)}
    except (KeyError, TypeError, AttributeError):
        return stored


def _server(stored: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in stored.items() if name not in ("unit", "model_id")}
    return {**kept, "needs_tmp": True} if "PrivateTmp=no" in str(stored.get("unit")) else kept


def _attempt(stored: dict[str, Any]) -> Any:
    """At first every attempt was a deploy, and was stored as one."""
    if stored["attempt"] is None or "intent" in stored["attempt"]:
        return stored["attempt"]
    deploy = _named(stored["attempt"])
    taken = deploy["release"]
    return {"intent": "deploy", "act": deploy["id"], "release": taken, "record": taken, "deploy": deploy}


def _in_order(deploys: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first times came from controllers' clocks. The order in which the node took the deploys is the true one."""
    history: list[dict[str, Any]] = []
    for deploy in map(_named, deploys):
        is_early = history and deploy["time"] < history[-1]["time"]
        history.append({**deploy, "time": history[-1]["time"] + TICK} if is_early else deploy)
    return history


def _named(deploy: dict[str, Any]) -> dict[str, Any]:
    return deploy if deploy.get("id") else {**deploy, "id": f"{deploy['time']:.3f}", "marks": [deploy["label"]]}


def baseline(record: dict[str, Any]) -> dict[str, Any]:
    """The first ones do not say which probes the server took. Their samples show it."""
    shown = {"log-probabilities": "fixed", "a chat": "chat", "a chat's log-probabilities": "chat"}
    return {"offers": {probe: True for probe, samples in shown.items() if record.get(samples)}, **record}


def narrow_copy(whole: str, core: str) -> str | None:
    """Copies of models once had only the core of the files. That of `whole` has the id `core`, if the node has it."""
    copy = os.path.join(os.path.dirname(whole), core)
    is_free = not os.path.islink(copy + WHOLE) or stands_for(copy, whole)  # not known to be of another model
    return copy if core and copy != whole and os.path.isdir(copy) and is_free else None


def marks(whole: str, core: str) -> dict[str, str]:
    """The links that are yet to be made, to tell `whole` from a narrow copy, and to tie its own to it."""
    links = (copy + WHOLE for copy in (whole, narrow_copy(whole, core)) if copy)
    return {link: whole for link in links if not os.path.islink(link)}


def stands_for(copy: str, whole: str) -> bool:
    """Whether `copy` is the narrow one of `whole`."""
    link = copy + WHOLE
    return copy != whole and os.path.islink(link) and os.path.realpath(link) == os.path.realpath(whole)


def roster(store: Store, kind: type[_T], router: str) -> _T | None:
    """Of vllm-router, which was installed in HAProxy's place. Its settings count even if its members are damaged."""
    settings: dict[str, Any] = store.read_disposable(Dict[str, Any], _ROUTER_SETTINGS) or {}
    listed: dict[str, Any] = store.read_disposable(Dict[str, Any], _ROUTER_MEMBERS) or {}
    keys = str(settings.get("key", "")).splitlines()
    bare: dict[str, Any] = {"router": router, "settings": settings, "keys": keys, "members": {}}
    for record in ({**bare, "members": listed.get("members")}, bare):
        with suppress(codec.Malformed):
            return codec.decode(kind, record)
    return None


def refuse_former_router(store: Store, router: str) -> None:
    if os.path.exists(store.path(_ROUTER_SETTINGS)):
        raise FleetError(
            f"{router} still runs vllm-router, which this version of the collection does not drive. "
            "Run router.yml once, which puts HAProxy in its place, and then run this again."
        )


def remove_former_router(store: Store) -> None:
    """Once HAProxy runs."""
    for name in ROUTER_FILES:
        durable.remove_whole(store.path(name))
