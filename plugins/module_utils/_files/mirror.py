"""Makes one folder show another with some files changed. The other is only read."""

from __future__ import annotations

import errno
import fcntl
import filecmp
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from typing import Iterable, Mapping, Optional, Sequence

from .._base import durable, paths
from .._base.errors import FleetError
from .._store import bytecode, entries
from .._store.blobs import Blobs
from .._store.records import Entry

Files = Mapping[str, Optional[Entry]]  # by path below a root. "" is the root itself, and None is no file.
_NO_HARD_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP)
_FICLONE = 0x40049409
_SPARE = 256 << 20  # what copies leave to the server that is running, or a twentieth of a small disk


class NoRoom(FleetError):
    pass


class Mirror:
    """What is unchanged is a symbolic link to the source.

    `update` looks before it writes. So it may be killed and repeated, and needs no space where all is right already.
    """

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.written: set[str] = set()  # files and folders that have not reached the disk

    def update(self, source: str, target: str, files: Files) -> None:
        entry = files.get("")
        if entry:
            self._write(target, entry)
        elif set(files) - {""}:
            self._update_folder(source, target, files)
        elif files or not os.path.lexists(source):
            self.discard(target)
        else:
            self._show(source, target)

    def point(self, link: str, to: str) -> None:
        if not (os.path.islink(link) and os.readlink(link) == to):
            self.discard(link)
            os.symlink(to, link)
            self.written.add(os.path.dirname(link))

    def keep_only(self, folder: str, names: Iterable[str]) -> None:
        """Make `folder` a real one that has no other names."""
        if os.path.isdir(folder) and not os.path.islink(folder):
            for name in set(os.listdir(folder)).difference(names):
                self.discard(os.path.join(folder, name))
            return
        self.discard(folder)
        os.mkdir(folder)
        os.chmod(folder, 0o755)
        self.written.add(os.path.dirname(folder))

    def discard(self, path: str) -> None:
        if os.path.lexists(path):
            durable.remove_whole(path)
            self.written.add(os.path.dirname(path))

    def flush(self) -> None:
        with ThreadPoolExecutor(16) as pool:  # the disk takes those that wait together in one step
            list(pool.map(durable.sync, filter(os.path.exists, self.written)))
        self.written.clear()

    def _show(self, source: str, target: str) -> None:
        self.point(target, source)

    def _show_bytecode(self, source: str, target: str, changed: set[str]) -> None:
        """`changed` has the modules whose bytecode is not to be shown."""

    def _update_folder(self, source: str, target: str, files: Files) -> None:
        names = paths.names(source)
        below: dict[str, dict[str, Entry | None]] = {
            name: {} for name in names if name != bytecode.CACHE and not name.startswith(paths.RESERVED_PREFIX)
        }
        for path in filter(None, files):
            name, __, rest = path.partition("/")
            below.setdefault(name, {})[rest] = files[path]
        self.keep_only(target, [*below, bytecode.CACHE])
        for name, part in below.items():
            self.update(os.path.join(source, name), os.path.join(target, name), part)
        if files and set(os.listdir(target)) <= {bytecode.CACHE}:
            self.discard(target)
        elif bytecode.CACHE in names:
            changed = {name.split(".")[0] for name, part in below.items() if part}
            self._show_bytecode(os.path.join(source, bytecode.CACHE), os.path.join(target, bytecode.CACHE), changed)

    def _write(self, target: str, entry: Entry) -> None:
        found = entries.observe(target)
        if found and (found["sha"], found["mode"]) == (entry["sha"], entry["mode"]):
            return
        self.discard(target)  # other views may share it
        with open(target, "xb") as stream:
            self.blobs.copy_into(entry["sha"], stream)
        _give(target, entry["uid"], entry["gid"])
        os.chmod(target, entry["mode"])
        bytecode.purge([target])
        self.written.update((target, os.path.dirname(target)))


class Repair(Mirror):
    """Puts the changed files of a view right, and leaves the others. The view is its own source."""

    def _show(self, source: str, target: str) -> None:
        pass


class SolidMirror(Mirror):
    """What is unchanged is a copy, so that code which resolves its own path stays inside, and no later write to the
    source reaches it. An equal file in one of `others` is shared by a hard link.
    """

    def __init__(self, blobs: Blobs, folder: str, others: Sequence[str]) -> None:
        super().__init__(blobs)
        self.folder = folder
        self.others = others

    def detach(self, target: str) -> None:
        """Replace a hard link that may lead to the source, in one step: a server may be running from it."""
        self._share(target, target)

    def _show(self, source: str, target: str) -> None:
        found = os.lstat(source)
        if stat.S_ISDIR(found.st_mode):
            self._update_folder(source, target, {})
        elif stat.S_ISLNK(found.st_mode):
            to = os.readlink(source)
            stays_inside = paths.is_within(os.path.normpath(os.path.join(os.path.dirname(target), to)), self.folder)
            self.point(target, to if stays_inside else os.path.join(os.path.dirname(source), to))
        elif stat.S_ISREG(found.st_mode) and _signature(target) != _signature(source):
            self.discard(target)
            self._share(source, target)

    def _show_bytecode(self, source: str, target: str, changed: set[str]) -> None:
        """The server may not write here, and would otherwise compile every module at every start."""
        if not os.access(source, os.R_OK | os.X_OK):  # then the server cannot use it either
            return
        if not os.path.isdir(target):
            self.keep_only(target, [])
        for name in set(os.listdir(source)).difference(os.listdir(target)):
            if name.endswith(".pyc") and name.split(".")[0] not in changed:
                self._share(os.path.join(source, name), os.path.join(target, name))

    def _share(self, source: str, target: str) -> None:
        self.written.add(os.path.dirname(target))
        part = os.path.join(os.path.dirname(target), paths.RESERVED_PREFIX + ".part")
        durable.remove(part)
        twins = (other + target[len(self.folder) :] for other in self.others)
        if not any(_is_equal(source, twin) and _link(twin, part) for twin in twins):
            _copy(source, part)
            self.written.add(target)
        os.rename(part, target)
        durable.remove(part)  # a rename leaves both names of one file


def _copy(source: str, target: str) -> None:
    found = os.stat(source)
    try:
        with open(source, "rb") as original, open(target, "xb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())  # on XFS and Btrfs it takes no space
    except OSError:
        disk = shutil.disk_usage(os.path.dirname(target))
        if disk.free - found.st_size < min(_SPARE, disk.total // 20):
            raise NoRoom(
                f"The disk of {os.path.dirname(target)} has {disk.free >> 20} MiB free, which is too little for the "
                "release's own copy of its packages. Nothing was stopped. Free some space, and run again."
            ) from None
        shutil.copyfile(source, target)
    _give(target, found.st_uid, found.st_gid)
    shutil.copystat(source, target)


def _give(path: str, uid: int, gid: int) -> None:
    """Only root can give a file away. Anyone else is also the account that serves."""
    if os.geteuid() == 0:
        durable.set_owner(path, uid, gid)


def _signature(path: str) -> tuple[int, ...] | None:
    found = entries.about(path)
    return (found.st_mode, found.st_size, found.st_mtime_ns) if found else None


def _is_equal(source: str, twin: str) -> bool:
    return _signature(source) == _signature(twin) and filecmp.cmp(source, twin, shallow=False)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK:
            raise
        return False
    return True
