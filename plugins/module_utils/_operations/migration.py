"""Takes over a node that an earlier release of the collection has deployed to, and restarts nothing.

_store/migrations.py reads that release's records. Here is what they cannot tell.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from .._base import durable
from .._launcher import launcher_files
from .._launcher.launcher import STARTED
from .._model.hashes import Hashes
from .._model.shelf import Shelf
from .._records.needs import Lacking
from .._records.release import Release
from .._records.request import Request
from .._slot import credentials, holder, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import releases
from .._store.store import Store
from . import models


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
        slot.migrate(slot.service.credentials or _credentials(slot))


def _credentials(slot: Slot) -> str | None:
    """Certificates that are older than the server's start are those that it has read."""
    server, mark = slot.service.installed, slot.store.path("run", STARTED)
    started = os.path.getmtime(mark) if os.path.exists(mark) else slot.service.started_at
    is_renewed = any(os.path.getmtime(file) > started for file in filter(os.path.exists, credentials.paths(server)))
    return "unknown" if is_renewed else credentials.digest(server) or None


def committed(slot: Slot, new: Release, hashes: Hashes, read_only: bool) -> Release | None:
    """The release in service. Files that its record does not know count as they are now, if the others still do."""
    old = slot.kept_release(slot.service.release)
    if old is None or old.further_contents is not None or models.has_other_shape(old):
        return old
    now = old
    if old.server and new.server and new.server.argv == old.server.argv:  # whose flags are read better today
        now = replace(old, server=replace(old.server, args=new.server.args))
    with suppress(Lacking):  # a model that is about to be left is not worth reading
        now = models.as_it_is(now, hashes)
        if old.contents.items() <= now.contents.items():
            if not read_only:
                slot.describe_anew(old.id, releases.save(slot.store, now))
            return now
    return old


def on_narrow_copy(request: Request, slot: Slot) -> Request | None:
    """The request for the model's copy in service, if that has only its core. The next release gets all of it."""
    asked, served = request.server, slot.service.installed and slot.service.installed.model
    if request.force or not (asked and asked.model and served and Shelf(slot.store).stands_for(served, asked.model)):
        return None
    return replace(request, server=replace(asked, model=served))
