"""Space set aside before a stop, so that a release which fills the disk cannot keep the node from reverting."""

from __future__ import annotations

import os
import shutil

from .._base import durable
from .._base.errors import FleetError
from .._files.changes import Changes
from . import caches
from .slot import Slot

FILE = "reserve"
RECORDS = 4 << 20  # the journal, the launcher, the first lines of a log, and so on
COMFORTABLE = 64 << 20


def set_aside(slot: Slot, changes: Changes) -> None:
    replaced = sum(os.path.getsize(operation["path"]) + 4096 for operation in changes.files if operation["before"])
    size = RECORDS + replaced + 8 * os.path.getsize(slot.store.path("state.json"))
    with open(slot.store.path(FILE), "ab") as stream:
        try:
            os.posix_fallocate(stream.fileno(), 0, size)
        except OSError as error:
            raise FleetError(
                f"{size >> 20} MiB, which a revert would need, cannot be set aside in {slot.store.folder} "
                f"({error.strerror}), so nothing was stopped. Free some space there."
            ) from error
        stream.truncate(size)


def use(slot: Slot) -> None:
    """Writes nothing. Only once the failed server has stopped, or it would fill that space too."""
    durable.remove(slot.store.path(FILE))
    if shutil.disk_usage(slot.store.folder).free >= COMFORTABLE:
        return
    if slot.supervisor:  # the end of the log is in the run's report
        slot.supervisor.drop_logs()
    failed = slot.kept_release(slot.service.release)
    for folder in (slot.store.path("run"), slot.store.path(*caches.FOLDER, caches.name(failed) if failed else "")):
        if os.path.isdir(folder) and not os.path.islink(folder):
            shutil.rmtree(folder)
