"""What earlier releases of the collection stored, in today's shape.

Records are migrated as they are read, and stay as they are on the disk until something changes them.
_operations/migration.py does what needs the node itself, and _verify/earlier.py what needs the next release.
"""

from __future__ import annotations

import os
from typing import Any, Mapping

from .._base import digests

# Of the service's part of state.json, and of release records. Every other record still has format 1.
SERVICE_FORMAT = 2
TICK = 0.001  # the least distance between two deploys' times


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
