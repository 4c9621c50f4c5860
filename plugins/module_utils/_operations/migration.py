"""Takes over a node that an earlier release of the collection has deployed to, and restarts nothing.

_store/migrations.py reads that release's records. Here is what they cannot tell.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import Iterable, Mapping

from .._base import durable
from .._base.errors import given
from .._launcher import launcher_files
from .._launcher.launcher import STARTED
from .._model.hashes import Hashes
from .._model.shelf import Shelf
from .._records.needs import Lacking
from .._records.release import Release
from .._records.request import Request
from .._slot import credentials, holder, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import releases
from .._store.store import Store
from . import models

UNKNOWN = "unknown"  # a digest that no file has


def migrate(store: Store, run: Run | None = None) -> None:
    """Before any change of the service. The launcher comes first, since today's reads both formats."""
    if not Slot(store).is_outdated:
        return
    with Slot.locked(store) as slot:
        if run:  # the run that has the node may be an earlier collection's, and could not go on
            holder.refuse_if_held(store, run)
        if slot.supervisor and slot.supervisor.runs_launcher:
            launcher_files.install(store, slot.supervisor.python)
        durable.remove(store.path(staged.FILE))
        secrets.close_records(store, _owner_of_secrets(store))
        slot.migrate(slot.service.credentials or _credentials(slot))


def _owner_of_secrets(store: Store) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        about = os.stat(store.path(secrets.FILE))
        return about.st_uid, about.st_gid
    return None


def _any_is_newer(slot: Slot, files: Iterable[str]) -> bool:
    """Than the server's start. Older files are those that it has read. A new link alone changes a file's ctime."""
    mark = slot.store.path("run", STARTED)
    started = os.path.getmtime(mark) if os.path.exists(mark) else slot.service.started_at
    found = map(os.stat, filter(os.path.exists, files))
    return any((each.st_ctime if each.st_nlink == 1 else each.st_mtime) > started for each in found)


def _credentials(slot: Slot) -> str | None:
    server = slot.service.installed
    return UNKNOWN if _any_is_newer(slot, credentials.paths(server)) else credentials.digest(server) or None


def committed(
    slot: Slot, new: Release, hashes: Hashes, secret_env: Mapping[str, str], read_only: bool
) -> Release | None:
    """The release in service, as today's collection would have recorded it."""
    old = slot.kept_release(slot.service.release)
    if old is None:
        return None
    now, moved = _with_contents(slot, old, new, hashes), secrets_in_record(slot, new, secret_env)
    now = replace(now, env={name: value for name, value in now.env.items() if name not in moved})
    if moved and not read_only:
        _move_to_secrets(slot.store, old.id, moved)
    if now != old and not read_only:
        slot.describe_anew(old.id, releases.save(slot.store, now, _mode(now.env)))
    return now


def secrets_in_record(slot: Slot, new: Release, secret_env: Mapping[str, str]) -> dict[str, str]:
    """Those of today's that the running server has already, from the time when vllm_env went into a release whole."""
    todays = secrets.among(secret_env).items() - new.env.items()
    old = slot.kept_release(slot.service.release) if todays and _owner_of_secrets(slot.store) else None
    return dict(old.env.items() & todays) if old else {}


def _move_to_secrets(store: Store, release_id: str, moved: Mapping[str, str]) -> None:
    """Out of each of the release's records, since the launcher reads the first."""
    owner = _owner_of_secrets(store)
    for file in filter(os.path.exists, map(store.path, secrets.FILES)):
        durable.write(file, json.dumps({**moved, **durable.read_json(file)}).encode(), 0o400, owner)
    for name in sorted(name for name in releases.records(store) if name.startswith(release_id)):
        file = store.path("releases", f"{name}.json")
        record = durable.read_json(file)
        record["env"] = {name: value for name, value in record["env"].items() if name not in moved}
        mode = _mode(record["env"])
        durable.write(file, json.dumps(record).encode(), mode, owner if mode == 0o400 else None)


def _mode(env: Mapping[str, str]) -> int:
    """Of a record. It may still hold a secret that today's inventory lacks."""
    return 0o400 if secrets.among(env) else 0o644


def _with_contents(slot: Slot, old: Release, new: Release, hashes: Hashes) -> Release:
    """Files that its record does not know count as they are now, unless they are newer than the server."""
    if old.further_contents is not None or models.has_other_shape(old):
        return old
    now = old
    if old.server and new.server and new.server.argv == old.server.argv:  # whose flags are read better today
        now = replace(old, server=replace(old.server, args=new.server.args))
    try:
        now = models.as_it_is(now, hashes)
    except Lacking:  # a model that is about to be left is not worth reading
        return old
    if not old.contents.items() <= now.contents.items():
        return old
    unrecorded = [*models.further(now, slot.store).items(), *({} if old.contents else models.core(now)).items()]
    replaced = {part: UNKNOWN for part, files in unrecorded if _any_is_newer(slot, files.values())}
    return replace(now, further_contents={**given(now.further_contents), **replaced})


def on_narrow_copy(request: Request, slot: Slot) -> Request | None:
    """The request for the model's copy in service, if that has only its core. The next release gets all of it."""
    asked, served = request.server, slot.service.installed and slot.service.installed.model
    if request.force or not (asked and asked.model and served and Shelf(slot.store).stands_for(served, asked.model)):
        return None
    return replace(request, server=replace(asked, model=served))
