"""Undoes what a patch script's own child process, which no guard sees, writes to a live root."""

from __future__ import annotations

import os
import shutil
import stat

from .._base import durable
from .._store import bytecode, entries


def _stats(root: str, relative: str = "") -> dict[str, os.stat_result]:
    """Of everything at and below a path, but bytecode."""
    path = entries.join(root, relative)
    if not os.path.lexists(path):
        return {}
    found = {relative: os.lstat(path)}
    if stat.S_ISDIR(found[relative].st_mode):
        for name in set(os.listdir(path)) - {bytecode.CACHE}:
            found.update(_stats(root, os.path.join(relative, name)))
    return found


def _signature(found: os.stat_result | None) -> tuple[int, ...]:
    if found is None:
        return ()
    content = () if stat.S_ISDIR(found.st_mode) else (found.st_ino, found.st_size, found.st_mtime_ns)
    return (found.st_mode, found.st_uid, found.st_gid, *content)


def _restore(live: str, spare: str, before: os.stat_result | None) -> None:
    now = os.lstat(live) if os.path.lexists(live) else None
    # What was changed in place is repaired in place, so that its other hard links are too.
    stays = now and before and stat.S_IFMT(now.st_mode) == stat.S_IFMT(before.st_mode) != stat.S_IFLNK
    if now and stat.S_ISDIR(now.st_mode):
        if not stays:
            shutil.rmtree(live)
    elif now and before and stays and now.st_ino == before.st_ino:
        os.chmod(live, 0o600)
    elif now:
        os.unlink(live)
    if before is None:
        return
    if stat.S_ISDIR(before.st_mode):
        os.makedirs(live, exist_ok=True)
    else:
        shutil.copy2(spare, live, follow_symlinks=False)
    if not stat.S_ISLNK(before.st_mode):
        durable.set_owner(live, before.st_uid, before.st_gid)
        os.chmod(live, stat.S_IMODE(before.st_mode))


class Watch:
    """A spare copy of each covered root, in `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._roots: dict[str, tuple[str, dict[str, os.stat_result]]] = {}

    def cover(self, root: str) -> None:
        if root not in self._roots:
            spare = os.path.join(self.folder, str(len(self._roots)))
            os.makedirs(self.folder, exist_ok=True)
            if os.path.isdir(root):
                shutil.copytree(root, spare, symlinks=True, ignore=shutil.ignore_patterns(bytecode.CACHE))
            else:
                shutil.copy2(root, spare)
            self._roots[root] = spare, _stats(root)

    def repair(self) -> list[str]:
        """Put back everything covered that has changed, and list it."""
        repaired = []
        for root, (spare, before) in self._roots.items():
            now = _stats(root)
            changed = [path for path in {*before, *now} if _signature(before.get(path)) != _signature(now.get(path))]
            for path in sorted(changed):
                _restore(entries.join(root, path), entries.join(spare, path), before.get(path))
                repaired.append(entries.join(root, path))
            if changed:
                self._roots[root] = spare, _stats(root)
        bytecode.purge(repaired)
        return repaired
