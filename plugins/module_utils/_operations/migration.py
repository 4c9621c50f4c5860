"""Takes over a node that an earlier release of the collection has deployed to, and restarts nothing.

_store/migrations.py reads that release's records. Here is what they cannot tell.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Iterable, Mapping

from .._base import durable
from .._base.errors import Damaged, given
from .._launcher import launcher_files
from .._launcher.launcher import STARTED
from .._model import contents
from .._model.hashes import Hashes
from .._records.needs import Lacking
from .._records.release import Release
from .._records.request import Request
from .._slot import credentials, holder, secrets, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import releases
from .._store.migrations import stands_for
from .._store.store import Store
from .._verify import baseline
from . import models

UNKNOWN = "unknown"  # a digest that no file has
_DECIDES_NUMBERS = re.compile(r"config\.json|tokenizer\.\w+|.*\.(safetensors|bin|pt|gguf)")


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
        close_records(store, _owner_of_secrets(store))
        slot.migrate(slot.service.credentials or _credentials(slot))


def close_records(store: Store, owner: tuple[int, int] | None) -> None:
    """A release that was stored with a secret in its environment is for the server's account alone to read."""
    for path in (store.path("releases", f"{name}.json") for name in releases.records(store)):
        with suppress(Damaged, AttributeError):  # which is named where it is needed
            if secrets.among(durable.read_json(path).get("env") or {}):
                durable.set_owner(path, *(owner or (os.geteuid(), os.getegid())))
                os.chmod(path, 0o400)


def _owner_of_secrets(store: Store) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        about = os.stat(store.path(secrets.FILE))
        return about.st_uid, about.st_gid
    return None


def _started(slot: Slot) -> float:
    """When the server last did. Older files are those that it has read."""
    mark = slot.store.path("run", STARTED)
    return os.path.getmtime(mark) if os.path.exists(mark) else slot.service.started_at


def _any_is_newer(files: Iterable[str], than: float) -> bool:
    """A copy may keep its source's mtime, and a new link alone changes a file's ctime."""
    found = map(os.stat, filter(os.path.exists, files))
    return any((each.st_ctime if each.st_nlink == 1 else each.st_mtime) > than for each in found)


def _credentials(slot: Slot) -> str | None:
    server = slot.service.installed
    is_replaced = _any_is_newer(credentials.paths(server), _started(slot))
    return UNKNOWN if is_replaced else credentials.digest(server) or None


def committed(
    slot: Slot, new: Release, hashes: Hashes, secret_env: Mapping[str, str], read_only: bool
) -> Release | None:
    """The release in service, as today's collection would have recorded it."""
    old = slot.kept_release(slot.service.release)
    if old is None:
        return None
    now, moved = _with_contents(slot, old, new, hashes), secrets_in_record(slot, new, secret_env)
    now = replace(now, env={name: value for name, value in now.env.items() if name not in moved})
    if old.further_contents is None and not read_only:  # first, since a complete record does not lead here again
        _complete_baselines(slot, now)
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
        return replace(old, numbers=now.numbers) if _has_same_weights(slot, now) else old
    unrecorded = [*models.further(now, slot.store).items(), *({} if old.contents else models.core(now)).items()]
    replaced = {part: UNKNOWN for part, files in unrecorded if _any_is_newer(files.values(), _started(slot))}
    return replace(now, further_contents={**given(now.further_contents), **replaced})


def _has_same_weights(slot: Slot, release: Release) -> bool:
    """Of the release in service, whose model has changed. A new template must not excuse wrong numbers."""
    files = contents.paths(models.core(release))
    deciding = (file for file in files if _DECIDES_NUMBERS.fullmatch(os.path.basename(file)))
    return not (slot.service.on_other_model or _any_is_newer(deciding, slot.service.started_at))


def _complete_baselines(slot: Slot, served: Release) -> None:
    """Those that the next release may be compared with. The first ones say less of their model than its record can."""
    last_good = slot.kept_release(slot.service.last_good) if slot.service.last_good != served.id else None
    if last_good and not last_good.numbers and last_good.contents == served.contents:  # a deploy was interrupted
        last_good = replace(last_good, numbers=served.numbers)
    for release in filter(None, (served, last_good)):
        stored = baseline.load(slot.store, release.id)
        if stored and stored.numerics.prompting is None and release.server and release.server.argv:
            now = baseline.numerics_of(slot.store, release)
            known = {name: getattr(now, name) for name in ("architecture", "dtype", "quantisation", "cache", "numbers")}
            model = stored.numerics.model if os.path.isabs(str(now.model)) else now.model  # a link may have moved
            numerics = replace(stored.numerics, model=model, **known)
            if numerics != stored.numerics:
                baseline.save(slot.store, release.id, replace(stored, numerics=numerics))


def on_narrow_copy(request: Request, slot: Slot) -> Request | None:
    """The request for the model's copy in service, if that has only its core. The next release gets all of it."""
    asked, served = request.server, slot.service.installed and slot.service.installed.model
    if request.force or not (asked and asked.model and served and stands_for(served, asked.model)):
        return None
    return replace(request, server=replace(asked, model=served))
