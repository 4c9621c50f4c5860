"""Takes the service away, and leaves the vendor's files."""

from __future__ import annotations

import os
import shutil
from typing import Any, Mapping

from .._base import detached, durable
from .._patch import report
from .._patch.changes import Changes
from .._patch.session import settle
from .._patch.survey import SERVICE, Survey
from .._service import accounts, process_group, secrets
from .._service.records import service_of
from .._store import releases
from .._store.store import Store
from . import activation, staged, status

# All that the service keeps in the state folder. Copies of hand-edited files are the user's, and stay.
SERVICE_FILES = ("launcher", secrets.FILE, secrets.VERIFIED_FILE, staged.FILE, accounts.FILE, process_group.RECORD)
SERVICE_FOLDERS = ("witness", "home", "run", "logs", "kernels", "overlays")


def remove(store: Store, options: Mapping[str, Any], check_mode: bool) -> dict[str, Any]:
    return _remove(store, options, True) if check_mode else detached.run(lambda: _remove(store, options, False))


def _remove(store: Store, options: Mapping[str, Any], check_mode: bool) -> dict[str, Any]:
    with store.locked(create=False), store.blobs() as blobs:
        settle(store, check_mode)
        survey = Survey(store, store.load(), SERVICE)
        state = survey.state
        status.refuse_lost_state(survey, options["roots"])
        changes = Changes(survey, {}, blobs)
        changes.refuse_edits(options["overwrite_edits"])
        result = {
            "changed": bool(state["service"] or staged.peek(store)),
            "kept": [],
            **report.summary(changes, with_diff=False),
        }
        if check_mode or not result["changed"]:
            return result

        result["warnings"] = activation.drain(store, state, options["drain_timeout"])
        activation.stop(store, state, successor=None)
        state["service"] = None
        service_of(state)  # empty, and still there for a run that has to finish this one
        result["kept"] = changes.commit()
        accounts.remove_created(store)
        releases.collect(store, state, SERVICE, keep=())
        _delete(store, SERVICE_FILES, SERVICE_FOLDERS)
        if state["roots"]:  # the standalone module's
            store.save({**state, "service": None})
        else:
            _delete(store, ("state.json",), ("blobs", "releases"))
            if not os.listdir(store.folder) and not os.path.ismount(store.folder):
                os.rmdir(store.folder)
        return result


def _delete(store: Store, files: tuple[str, ...], folders: tuple[str, ...]) -> None:
    for folder in filter(os.path.isdir, map(store.path, folders)):
        shutil.rmtree(folder)
    for name in files:
        durable.remove(store.path(name))
