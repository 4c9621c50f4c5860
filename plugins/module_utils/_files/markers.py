"""The hidden file by which a managed root names the one store that owns it."""

from __future__ import annotations

import json
import os
from glob import escape, glob
from typing import Any

from .._base import paths
from .._store.records import FORMAT, State
from .._store.store import Store, read_record

NAME = paths.RESERVED_PREFIX + ".json"


def location(root: str, is_file: bool | None = None) -> str:
    """Inside a package, or beside a top-level module. By default, as the root is now."""
    folder, name = os.path.split(root)
    if os.path.isfile(root) if is_file is None else is_file:
        return os.path.join(folder, f"{paths.RESERVED_PREFIX}.{name}.json")
    return os.path.join(root, NAME)


def content(store: Store, state: State, owner: str) -> bytes:
    marker = {"format": FORMAT, "state_dir": store.folder, "store": state["id"], "owner": owner}
    return json.dumps(marker, sort_keys=True).encode() + b"\n"


def marked_roots(site: str) -> list[str]:
    packages = map(os.path.dirname, glob(os.path.join(escape(site), "*", NAME)))
    beside = glob(location(os.path.join(escape(site), "*"), is_file=True))
    modules = (os.path.basename(path)[len(paths.RESERVED_PREFIX) + 1 : -len(".json")] for path in beside)
    return [os.path.realpath(os.path.join(site, name)) for name in (*packages, *modules)]


def _read(root: str) -> Any:
    return read_record(location(root), ("state_dir", "store", "owner"))


def is_foreign(root: str, store: Store) -> bool:
    """Whether the root names another state folder."""
    marker = _read(root)
    return bool(marker) and marker["state_dir"] != store.folder


def service_folder(root: str) -> str | None:
    """The state folder of the service that the root belongs to."""
    marker = _read(root)
    return str(marker["state_dir"]) if marker and marker["owner"] == "service" else None


def is_lost(root: str, store: Store, state: State) -> bool:
    """Whether the root names this state folder, which no longer knows it."""
    marker = _read(root)
    return bool(marker) and marker["state_dir"] == store.folder and root not in state["roots"]


def objection(root: str, store: Store, state: State) -> str | None:
    """Why this store may not manage the root, if it may not."""
    marker = _read(root)
    if marker is None or (marker["store"] == state["id"] and root in state["roots"]):
        return None
    if is_lost(root, store, state):
        return (
            f"{root} was patched before, but the state folder {store.folder}, which held its originals, was lost. "
            "Restore that folder, or supply the originals (vllm_originals), or delete the package's folder and "
            "install it afresh."
        )
    user = "a service that deploy.yml manages" if marker["owner"] == "service" else "another store"
    return (
        f"{root} belongs to {user}, with the state folder {marker['state_dir']}. "
        "Use that state folder, or restore the root from there first."
    )
