"""Takes the service away, and leaves the vendor's files."""

from __future__ import annotations

import os
from dataclasses import replace

from .._base import compiled, durable, state_folder
from .._files import report, views
from .._files.changes import Changes
from .._files.survey import SERVICE, Survey
from .._model import hashes, shelf
from .._records.calls import Expected
from .._runtime import environments, pulling, wheel_cache
from .._slot import events, holder, reserve, secrets, staged, stops
from .._slot.slot import Slot
from .._store import releases
from .._store.blobs import Blobs
from .._store.store import Store
from .._supervisor import accounts, containers, process_group
from .._verify import baseline, snapshot
from . import claims, edits, obstacles, status, switch, todo
from .todo import Prepared
from .visit import Visit

# All that the service keeps in the state folder. Copies of hand-edited files are the user's, and stay.
FILES = (
    "launcher",
    compiled.NAME,
    *secrets.FILES,
    staged.FILE,
    reserve.FILE,
    accounts.FILE,
    process_group.RECORD,
    holder.FILE,
    events.FILE,
    edits.FILE,
    hashes.FILE,
)
RUNTIMES = (views.FOLDER, environments.FOLDER, wheel_cache.FOLDER, pulling.FOLDER, containers.FOLDER)
FOLDERS = (
    *("witness", "home", "run", "logs", "kernels", "overlays"),
    *(baseline.FOLDER, shelf.FOLDER, stops.FOLDER, *RUNTIMES),
)


def stage_removal(visit: Visit, expected: Expected, overwrite_edits: bool) -> Prepared:
    """Refuses whatever the removal would, before any hook has run."""
    roots = status.roots_if_new(visit, expected)
    with visit.slot() as slot, visit.store.blobs() as blobs:
        status.refuse_other_state(slot, roots)
        files = report.summary(_checked(slot, blobs, overwrite_edits), with_diff=False)["changes"]
        nothing = todo.nothing(slot, snapshot.take(slot, visit.patience))
        return replace(nothing, todo=["remove"] * _is_there(slot), changes=files)


def remove(visit: Visit, overwrite_edits: bool, drain_timeout: float) -> None:
    def work() -> None:
        with visit.slot_after_drain(drain_timeout) as slot, visit.store.blobs() as blobs:
            changes = _checked(slot, blobs, overwrite_edits)
            if _is_there(slot):
                visit.take()
                with switch.drained(visit, slot, drain_timeout):
                    slot.stop(successor=None)
                slot.remove(changes.commit)
                _forget(slot)

    visit.outliving(type(None), work)


def _checked(slot: Slot, blobs: Blobs, overwrite_edits: bool) -> Changes:
    changes = Changes(Survey(slot.store, slot.state, SERVICE), {}, blobs)
    changes.refuse_edits(overwrite_edits)
    obstacles.refuse_commit(changes)
    accounts.created(slot.store)  # refuses a damaged record
    return changes


def _is_there(slot: Slot) -> bool:
    prepared = map(slot.store.path, (staged.FILE, shelf.FOLDER, *RUNTIMES))
    return bool(slot.state["service"]) or any(map(os.path.exists, prepared))


def _forget(slot: Slot) -> None:
    store = slot.store
    with accounts.one_at_a_time():
        claims.hand_over_accounts(slot)
        accounts.remove_created(store)
    releases.collect(store, slot.state, SERVICE, keep=())
    pulling.collect(store, used=())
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
