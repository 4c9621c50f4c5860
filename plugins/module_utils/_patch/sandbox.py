"""The private copy of the packages that patch scripts work on."""

from __future__ import annotations

import os
import shutil
import stat
from typing import Iterator

from .._base import digests, durable
from .._base.errors import FleetError
from .base import walk
from .tree import Staged, Tree, portable_mode


def _snapshot(folder: str) -> dict[str, tuple[int, ...]]:
    stats = ((path, os.lstat(os.path.join(folder, path))) for path in walk(folder))
    return {path: (found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode) for path, found in stats}


def _differing(before: dict[str, tuple[int, ...]], after: dict[str, tuple[int, ...]]) -> list[str]:
    return sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))


class Copy:
    """Real files, no links, that show some packages of a tree. One copy serves all of a run's scripts."""

    def __init__(self, tree: Tree, folder: str) -> None:
        self.tree = tree
        self.folder = folder
        self.tops: set[str] = set()
        self._shown: dict[str, Staged | None] = {}
        self._seen: dict[str, tuple[int, ...]] = {}
        os.mkdir(folder)

    def show(self, tops: set[str]) -> None:
        """Bring the copy up to date with the tree, for `tops` and all that it showed before."""
        self.tops |= tops
        wanted = dict(pair for top in sorted(self.tops) for pair in self._sources(top))
        now = _snapshot(self.folder)
        for path in _differing(self._seen, now):  # left by a script whose changes were not taken
            self._shown.pop(path, None)
        for path in (now.keys() | self._shown.keys()) - wanted.keys():
            if path in now:
                os.unlink(os.path.join(self.folder, path))
            self._shown.pop(path, None)
        for path, source in wanted.items():
            staged = self.tree.staged.get(path)
            if path not in self._shown or self._shown[path] != staged:
                target = os.path.join(self.folder, path)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if os.path.isdir(target) and not os.path.islink(target):
                    shutil.rmtree(target)
                durable.remove(target)
                shutil.copyfile(source, target)
                os.chmod(target, self._mode(path, source))
                os.utime(target, (1, 1))  # any write shows, however coarse the clock
                self._shown[path] = staged
        self._seen = _snapshot(self.folder)

    def changes(self) -> dict[str, Staged | None]:
        """What a script has done to the copy since `show`. New content goes to the blobs."""
        changes: dict[str, Staged | None] = {}
        now = _snapshot(self.folder)
        touched, self._seen = _differing(self._seen, now), now
        for path in touched:
            self._shown.pop(path, None)
        for path in touched:
            file, before, after = os.path.join(self.folder, path), self.tree.get(path), None
            if path in now and not stat.S_ISREG(os.lstat(file).st_mode):
                raise FleetError(f"the script made {path} a symbolic link or a special file. Have it write a real one.")
            if path in now:
                mode = stat.S_IMODE(os.stat(file).st_mode)
                # A script that writes a temporary file and renames it does not mean to make the target private.
                keeps_mode = before and bool(mode & 0o100) == bool(before.mode & 0o100)
                after = Staged(digests.of_file(file), before.mode if before and keeps_mode else portable_mode(mode))
                self.tree.blobs.add_file(file, after.sha)
            if after != before:
                changes[path] = after
        return changes

    def _sources(self, top: str) -> Iterator[tuple[str, str]]:
        base = self.tree.base(top)
        for path in self.tree.files(top):
            if self._is_vendors(path):
                live = base.absolute(path.partition("/")[2])
                if os.path.isfile(live):
                    yield path, live
            else:
                yield path, self.tree.source(path)

    def _is_vendors(self, path: str) -> bool:
        """Whether the live file can stand for `path` as it is, without being hashed."""
        base, relative = self.tree.locate(path)
        return path not in self.tree.staged and relative not in base.record["files"]

    def _mode(self, path: str, source: str) -> int:
        return (stat.S_IMODE(os.stat(source).st_mode) if self._is_vendors(path) else self.tree.mode(path) or 0) | 0o600
