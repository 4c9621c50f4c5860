"""Changes files in several roots, all or nothing.

1. The journal lists every operation, and reaches the disk first.
2. New files, and hard links to the old ones, go into a work folder on each root's file system, and reach the disk.
3. The operations run. Each is one rename, unlink, mkdir or rmdir. Their results are checked and reach the disk.
4. state.json, naming this commit, is renamed into place. That is the moment at which the commit has happened.
5. The work folders go, then the journal.

Recovery finds the journal and, unless step 4 was reached, renames the old files back, which needs no free space.
Each of its operations looks before it acts, so it may itself be killed and repeated.
"""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from contextlib import ExitStack
from typing import Literal, TypedDict, Union

from .._base import durable, locks, paths
from .._base.errors import FleetError, refuse
from . import bytecode, entries
from .blobs import Blobs
from .records import Access, Entry, State
from .store import LOCK_TIMEOUT, Store


class FileOperation(TypedDict):
    kind: Literal["file"]
    path: str
    before: Entry | None
    after: Entry | None
    near: str  # a folder on the same file system that exists before and after the commit


class FolderOperation(TypedDict):
    kind: Literal["mkdir", "rmdir"]
    path: str
    access: Access


Operation = Union[FileOperation, FolderOperation]


class Journal(TypedDict):
    commit: str
    operations: list[Operation]


def commit(store: Store, blobs: Blobs, operations: list[Operation], state: State) -> None:
    """Run `operations` in order and save `state`, or do neither. The caller holds the store's lock."""
    journal: Journal = {"commit": uuid.uuid4().hex, "operations": operations}
    with ExitStack() as held:
        # Runs with different state folders meet only here.
        for folder in sorted({operation["near"] for __, operation in _files(journal)}):
            held.enter_context(locks.locked(folder, LOCK_TIMEOUT))
        _expect(journal, "before", "These files changed after they were read, so nothing was written. Run again.")
        try:
            store.write(journal, "journal.json")
            _prepare(journal, blobs)
            _apply(journal)
            _expect(journal, "after", "These files did not read back as they were written. Check the disk.")
            store.save({**state, "commit": journal["commit"]})
            _finish(store, journal)
        except (OSError, FleetError) as error:
            raise FleetError(f"The commit failed: {error}\n{_outcome(store, journal)}") from error
    state["commit"] = journal["commit"]


def recover(store: Store) -> bool:
    """Finish or undo an interrupted commit, and say whether there was one. The caller holds the store's lock."""
    journal = store.read(Journal, "journal.json")
    if journal is None:
        return False
    durable.sync(store.folder)  # what state.json says must not change after we act on it
    if store.load()["commit"] != journal["commit"]:
        _undo(journal)
    _finish(store, journal)
    return True


def _outcome(store: Store, journal: Journal) -> str:
    try:
        recover(store)
    except OSError as error:
        return f"Cleaning up failed too: {error}. Remove the cause and run again, which completes it."
    ending = "The new files are all in place" if store.load()["commit"] == journal["commit"] else "No file was changed"
    return f"{ending}. Remove the cause, such as a full disk or a missing `become`, and run again."


def _files(journal: Journal) -> list[tuple[str, FileOperation]]:
    """Each file operation, with the stem of its `.new` and `.old` files."""
    work = f"{paths.RESERVED_PREFIX}-{journal['commit']}"
    return [
        (os.path.join(operation["near"], work, str(index)), operation)
        for index, operation in enumerate(journal["operations"])
        if operation["kind"] == "file"
    ]


def _work_folders(journal: Journal) -> list[str]:
    return sorted({os.path.dirname(stem) for stem, __ in _files(journal)})


def _expect(journal: Journal, side: Literal["before", "after"], headline: str) -> None:
    refuse(headline, (op["path"] for __, op in _files(journal) if entries.observe(op["path"]) != op[side]))


def _set_access(path: str, access: Access) -> None:
    durable.set_owner(path, access["uid"], access["gid"])
    os.chmod(path, access["mode"])


def _prepare(journal: Journal, blobs: Blobs) -> None:
    for folder in _work_folders(journal):
        durable.make_folder(folder, 0o700)
    written = []
    for stem, operation in _files(journal):
        if operation["after"]:
            with open(stem + ".new", "xb") as stream:
                blobs.copy_into(operation["after"]["sha"], stream)
            _set_access(stem + ".new", operation["after"])
            bytecode.outdate(stem + ".new", operation["path"])
            written.append(stem + ".new")
        if operation["before"]:
            _back_up(operation["path"], stem + ".old", operation["before"])
    for path in written + _work_folders(journal):
        durable.sync(path)


def _back_up(path: str, backup: str, access: Access) -> None:
    try:
        os.link(path, backup)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EMLINK, errno.ENOTSUP):
            raise
        shutil.copy2(path, backup + ".part")  # this file system has no hard links
        _set_access(backup + ".part", access)
        durable.sync(backup + ".part")
        os.rename(backup + ".part", backup)


def _apply(journal: Journal) -> None:
    stems = iter(_files(journal))
    for operation in journal["operations"]:
        if operation["kind"] == "file":
            stem, __ = next(stems)
            if operation["after"]:
                os.rename(stem + ".new", operation["path"])
            else:
                os.unlink(operation["path"])
        elif operation["kind"] == "mkdir":
            _make(operation)
        else:
            _remove(operation["path"])
    _settle(journal)


def _undo(journal: Journal) -> None:
    stems = reversed(_files(journal))
    for operation in reversed(journal["operations"]):
        path = operation["path"]
        if operation["kind"] == "file":
            _put_back(*next(stems))
        elif operation["kind"] == "rmdir":
            if os.path.isdir(os.path.dirname(path)) and not os.path.isfile(path):
                _make(operation)
        elif os.path.isdir(path) and set(os.listdir(path)) <= {bytecode.CACHE}:
            _remove(path)
    _settle(journal)


def _put_back(stem: str, operation: FileOperation) -> None:
    path = operation["path"]
    # Anything but our own result was either never replaced, or installed by someone else since.
    if os.path.isdir(path) or entries.sha(entries.observe(path)) != entries.sha(operation["after"]):
        return
    if operation["before"] is None:
        os.unlink(path)
    elif os.path.exists(stem + ".old"):
        os.rename(stem + ".old", path)


def _make(operation: FolderOperation) -> None:
    if not os.path.isdir(operation["path"]):
        os.mkdir(operation["path"])
    _set_access(operation["path"], operation["access"])


def _remove(folder: str) -> None:
    if os.path.isdir(os.path.join(folder, bytecode.CACHE)):
        shutil.rmtree(os.path.join(folder, bytecode.CACHE))
    os.rmdir(folder)


def _settle(journal: Journal) -> None:
    bytecode.purge(operation["path"] for __, operation in _files(journal))
    folders = {os.path.dirname(operation["path"]) for operation in journal["operations"]}
    folders.update(operation["path"] for operation in journal["operations"] if operation["kind"] != "file")
    for folder in sorted(filter(os.path.isdir, folders), reverse=True):
        durable.sync(folder)


def _finish(store: Store, journal: Journal) -> None:
    for folder in _work_folders(journal):
        if os.path.isdir(folder):
            shutil.rmtree(folder)
        if os.path.isdir(os.path.dirname(folder)):
            durable.sync(os.path.dirname(folder))
    durable.remove(store.path("journal.json"))
    durable.sync(store.folder)
