"""Takes the service away, and leaves the vendor's files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, List

from .._base import detached, durable, state_folder
from .._files import report, views
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._model import hashes, shelf
from .._runtime import environments, wheel_cache
from .._slot import holder, reserve, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import releases
from .._store.store import Store
from .._supervisor import accounts, process_group
from .._verify import baseline, snapshot
from .._verify.snapshot import Patience
from . import claims, obstacles, status, switch, todo

# All that the service keeps in the state folder. Copies of hand-edited files are the user's, and stay.
FILES = (
    "launcher",
    *secrets.FILES,
    staged.FILE,
    reserve.FILE,
    accounts.FILE,
    process_group.RECORD,
    holder.FILE,
    hashes.FILE,
)
RUNTIMES = (views.FOLDER, environments.FOLDER, wheel_cache.FOLDER)
FOLDERS = ("witness", "home", "run", "logs", "kernels", baseline.FOLDER, "overlays", shelf.FOLDER, *RUNTIMES)


@dataclass(frozen=True)
class Removal:
    roots: List[str]  # the node's vLLMs
    overwrite_edits: bool
    drain_timeout: float


def predict(store: Store, asked: Removal, patience: Patience, run: Run | None, check_mode: bool) -> dict[str, Any]:
    """Refuses whatever the removal would, before any hook has run."""
    with Slot.locked(store, check_mode) as slot, store.blobs() as blobs:
        if not check_mode:
            holder.refuse_if_held(store, run)
        result = _check(slot, Changes(Survey(store, slot.state, SERVICE), {}, blobs), asked)
        return todo.nothing(slot, snapshot.take(slot, patience)).result(**result)


def remove(store: Store, asked: Removal, patience: Patience, run: Run | None) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        with Slot.locked(store) as slot, store.blobs() as blobs:
            holder.refuse_if_held(store, run)
            changes = Changes(Survey(store, slot.state, SERVICE), {}, blobs)
            result = _check(slot, changes, asked)
            if result["changed"]:
                holder.take(store, run)
                with switch.drained(slot, asked.drain_timeout, patience.request_timeout, {}) as result["run_notes"]:
                    slot.stop(successor=None)
                result["kept"] = slot.remove(changes.commit)
                _forget(slot)
            return result

    return detached.run(work)


def _check(slot: Slot, changes: Changes, asked: Removal) -> dict[str, Any]:
    status.refuse_other_state(slot, asked.roots)
    changes.refuse_edits(asked.overwrite_edits)
    obstacles.refuse_commit(changes)
    accounts.created(slot.store)  # refuses a damaged record
    prepared = map(slot.store.path, (staged.FILE, shelf.FOLDER, *RUNTIMES))
    is_there = bool(slot.state["service"]) or any(map(os.path.exists, prepared))
    return {"changed": is_there, "kept": [], **report.summary(changes, with_diff=False)}


def _forget(slot: Slot) -> None:
    store = slot.store
    with accounts.one_at_a_time():
        claims.hand_over_accounts(slot)
        accounts.remove_created(store)
    releases.collect(store, slot.state, SERVICE, keep=())
    _delete(store, FILES, FOLDERS)
    if slot.state["roots"]:  # the standalone module's
        store.save({**slot.state, "service": None})
        return
    _delete(store, ("state.json",), ("blobs", "releases"))
    if not os.listdir(store.folder) and not os.path.ismount(store.folder):
        os.rmdir(store.folder)


def _delete(store: Store, files: tuple[str, ...], folders: tuple[str, ...]) -> None:
    for folder in filter(os.path.isdir, map(store.path, folders)):
        state_folder.delete(folder)
    for name in files:
        durable.remove(store.path(name))
