"""Reads what a script has made of one package, or of the model's folder."""

from __future__ import annotations

import os
import stat
from typing import Callable, Collection, Iterator, Tuple

from ..._base import digests, paths
from ..._base.errors import FleetError
from ..._store import bytecode, entries
from ..tree import Staged, Tree, portable_mode
from .job import LARGE, Job

MAX_BYTES = 2 << 30
_MAX_LINKS = 40
Signature = Tuple[int, ...]


def signature(path: str) -> Signature | None:
    """Differs after any write. A file that the script gets is dated 1970, so a coarse clock hides none."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def files_of(tree: Tree, top: str) -> list[str]:
    """What a script may rely on. A model's hidden folders belong to the tool that downloaded it."""
    return [path for path in tree.files(top) if not (top == paths.MODEL and "/." in os.path.dirname(path))]


def is_vendors(tree: Tree, path: str) -> bool:
    """Whether the live file stands for `path` as it is."""
    base, relative = tree.locate(path)
    return path not in tree.staged and relative not in base.record["files"]


def source(tree: Tree, path: str) -> str:
    """A file with the content of `path`. A vendor's file is not hashed for this, and may be a link."""
    base, relative = tree.locate(path)
    return base.absolute(relative) if is_vendors(tree, path) else tree.source(path)


def fingerprint(tree: Tree, top: str) -> str:
    def content(path: str) -> str | int | None:
        file = source(tree, path)
        if not os.path.isfile(file):
            return None
        if os.path.getsize(file) > LARGE and path not in tree.staged:
            return os.path.getsize(file)
        found = None if tree.is_link(path) else tree.get(path)
        return found.sha if found else digests.of_file(file)

    return digests.of_value({path: content(path) for path in files_of(tree, top)})


class Harvest:
    """`seen` says where one of the script's paths is to be found, and `before` which signature it had."""

    def __init__(self, job: Job, seen: Callable[[str], str], before: Callable[[str], Signature | None]) -> None:
        self.job, self.seen, self.before = job, seen, before
        self._room = MAX_BYTES

    def take(self, top: str, folder: str, had: list[str]) -> dict[str, Staged | None]:
        """What was written in `folder`, and None for each target path in `had` that is gone."""
        written: dict[str, Staged | None] = {}
        present = set()
        for relative in self._listing(folder):
            path, file = entries.join(top, relative), entries.join(folder, relative)
            if signature(self.seen(file)) == self.before(file):
                present.add(path)
            else:
                written.update(self._files(path, file, 0))
        return {**dict.fromkeys(path for path in had if path not in present), **written}

    def take_payload(self, kept: Collection[str]) -> Iterator[tuple[str, Staged]]:
        """The script's own folder as it has left it, but for the node's folders in it, which are `kept`."""

        def below(name: str, path: str, above: tuple[str, ...]) -> Iterator[tuple[str, Staged]]:
            real = self._resolve(path)
            if real in kept or any(paths.is_within(folder, real) for folder in above if real):
                return
            if real and os.path.isdir(self.seen(real)):
                for child in self._children(real):
                    yield from below(os.path.join(name, child), os.path.join(real, child), (*above, real))
            elif real and os.path.isfile(self.seen(real)):
                yield name, Staged(self._keep(path, self.seen(real)), portable_mode(os.stat(self.seen(real)).st_mode))

        return below("", self.job.source, ())

    def _children(self, folder: str) -> list[str]:
        names = os.listdir(self.seen(folder))
        return [name for name in names if name != bytecode.CACHE and not name.startswith(paths.RESERVED_PREFIX)]

    def _listing(self, folder: str) -> Iterator[str]:
        found = signature(self.seen(folder))
        if found and stat.S_ISDIR(found[0]):
            for name in self._children(folder):
                yield from (entries.join(name, relative) for relative in self._listing(os.path.join(folder, name)))
        elif found:
            yield ""

    def _files(self, path: str, file: str, depth: int) -> Iterator[tuple[str, Staged]]:
        """A link counts as a copy of what it leads to, which may be gone once the script has ended."""
        real = self._resolve(file)
        if self._is_payloads_link(file) and (not real or paths.is_within(file, real)):
            return  # it came along with a folder, and leads nowhere or in a circle
        mode = os.lstat(self.seen(real)).st_mode if real and depth < _MAX_LINKS else 0
        if stat.S_ISDIR(mode):
            for relative in self._listing(real):
                yield from self._files(f"{path}/{relative}", os.path.join(real, relative), depth + 1)
        elif stat.S_ISREG(mode):
            yield path, self._stage(path, self.seen(real), stat.S_IMODE(mode))
        else:
            what = "a special file" if mode else "a link that leads to no file"
            raise FleetError(f"the script made {paths.shown(path)} {what}. Have it write a real one.")

    def _is_payloads_link(self, file: str) -> bool:
        step, seen = self.job.step, self.seen(file)
        return step["kind"] == "shell" and os.path.islink(seen) and os.readlink(seen) in step["links"].values()

    def _keep(self, path: str, file: str) -> str:
        self._room -= os.path.getsize(file)
        if self._room < 0:
            raise FleetError(
                f"with {paths.shown(path)}, the script's result is over the limit of {MAX_BYTES >> 30} GiB. "
                "It should neither rewrite weights, nor link to them or to a large package."
            )
        sha = digests.of_file(file)
        self.job.keep(file, sha)
        return sha

    def _stage(self, path: str, file: str, mode: int) -> Staged:
        before, sha = self.job.tree.get(path), self._keep(path, file)
        # A script that writes a temporary file and renames it does not mean to make the target private.
        keeps_mode = before and bool(mode & 0o100) == bool(before.mode & 0o100)
        return Staged(sha, before.mode if before and keeps_mode else portable_mode(mode))

    def _resolve(self, file: str) -> str:
        """realpath as the script would see it, or "" if there is nothing."""
        real, parts, links = "/", file.split("/"), 0
        while parts and links < _MAX_LINKS:
            step = os.path.normpath(os.path.join(real, parts.pop(0)))
            if os.path.islink(self.seen(step)):
                target, links = os.readlink(self.seen(step)), links + 1
                real, parts = "/" if target.startswith("/") else real, target.split("/") + parts
            else:
                real = step
        return real if not parts and os.path.lexists(self.seen(real)) else ""
