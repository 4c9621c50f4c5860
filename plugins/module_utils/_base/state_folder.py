"""Which names in a state folder are ours. We delete what has them, so a folder in which another uses one is refused."""

from __future__ import annotations

import os
import re

from . import durable
from .errors import Damaged, FleetError

_HASH = r"([0-9a-f]{12}|[0-9a-f]{64})(\.\w+)?"
# What may be there before state.json is, each with the names that we give to what is in it.
_EARLY_FOLDERS = {
    "blobs": rf"(memo-)?{_HASH}",
    "releases": r"(0-[0-9a-f]{10}|[0-9a-f]{12})(\.[0-9a-f]{12})?\.json(\.new)?",
    "kernels": rf"{_HASH}|locks",
    "views": _HASH,
    "runtimes": r"[0-9a-f]{12}-[0-9a-f]{6}.*",
    "wheels": _HASH,
    "images": r"[0-9a-f]{12}|(docker|podman)\.json(\.new)?",
    "pulled": rf"{_HASH}(\.new)?",
    "overlays": r"tmp\w{8}|fleetops-.*",
    "fleet-models": r"([0-9a-f]{12}|files|incoming|wanted|offer)\b.*",
}
_LOGS = r"server\.log.*|guard\.log|start-failed"
_LATER = ("home", "run", "logs", "witness", "baselines", "launcher", "reserve", "compiled", "events.jsonl", "stops")
_RECORDS = (
    "state.json",
    "journal.json",
    "staged.json",
    "holder.json",
    "accounts.json",
    "process.json",
    "model-hashes.json",
    "installs.json",
)
_SECRETS = ("secrets.json", "secrets.verified.json", "secrets.previous.json")


def refuse_foreign(folder: str) -> None:
    if not os.path.isabs(folder) or not os.path.isdir(folder) or _has_served(folder):
        return
    theirs = [name for name in sorted(os.listdir(folder)) if _is_anothers(os.path.join(folder, name))]
    if theirs:
        raise FleetError(
            f"{folder} is in use: it has {', '.join(theirs)}, which fleetops.vllm did not make, and would replace or "
            "delete. Nothing was changed. Set vllm_state_dir to a folder of its own."
        )


def delete(path: str) -> None:
    """One of our folders. What someone else has put among our logs or kernels stays."""
    ours = {"logs": _LOGS, "kernels": _EARLY_FOLDERS["kernels"]}.get(os.path.basename(path), r"(?s).*")
    for entry in [each for each in os.scandir(path) if re.fullmatch(ours, each.name)]:
        durable.remove_whole(entry.path)
    if not (os.listdir(path) or os.path.islink(path) or os.path.ismount(path)):
        os.rmdir(path)


def _has_served(folder: str) -> bool:
    """Also if its state.json has since been lost or damaged, which has a message of its own."""
    is_there = os.path.exists(os.path.join(folder, "witness", "sitecustomize.py"))
    return is_there or _is_record(os.path.join(folder, "state.json"), "format", "roots")


def _is_record(path: str, *keys: str) -> bool:
    try:
        record = durable.read_json(path)
    except (Damaged, IsADirectoryError):
        return False
    return isinstance(record, dict) and all(key in record for key in keys)


def _is_anothers(path: str) -> bool:
    folder, name = os.path.split(path)
    if name in _RECORDS:  # one of ours may be damaged
        beside = (os.path.join(folder, each) for each in ("blobs", "fleet-models"))
        return not (_is_record(path, "format") or any(map(os.path.isdir, beside)))
    if name not in (*_EARLY_FOLDERS, *_LATER, *_SECRETS):
        return False
    if not os.path.isdir(path):
        return True
    return not all(
        re.fullmatch(_EARLY_FOLDERS.get(name, ""), each) for each in os.listdir(path) if each != "lost+found"
    )
