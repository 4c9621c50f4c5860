"""The SHA-256 of a model's files. Each is read once, and from then on known by its stat."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Iterable, List, Mapping

from .._base import digests
from .._base.errors import FleetError
from .._records.needs import Lacking, Need, Needs
from .._store.store import Store

FILE = "model-hashes.json"
ROOM = 100_000  # files; the oldest are forgotten
MOST_READERS = 8
SAVING_SECONDS = 1
READ_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class _File:
    hashes: List[List[str]]  # a stamp and its file's hash, oldest first


def stamp(path: str) -> str:
    """Any write changes the ctime. Nodes that share a file differ in its device and folder, so those are left out."""
    found = os.stat(path)
    name = os.path.basename(os.path.realpath(path))
    return digests.of_value([name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns])[:32]


class Hashes:
    """`known` comes from other nodes. With `read_only`, nothing is remembered beyond this object."""

    def __init__(self, store: Store, read_only: bool, known: Mapping[str, str] | None = None) -> None:
        file = store.read_disposable(_File, FILE)
        self.store, self._read_only = store, read_only
        self._saved = {each[0]: each[1] for each in file.hashes if len(each) == 2} if file else {}
        self._known = {**self._saved, **(known or {})}

    def require_few(self, paths: Iterable[str]) -> None:
        """Of those that would have to be read. More are read in a call of their own, which holds no lock."""
        unknown = self.unknown(paths)
        size = sum(map(os.path.getsize, unknown.values()))
        if size > READ_AT_ONCE:
            raise Lacking(unread(unknown, size))

    def unknown(self, paths: Iterable[str]) -> dict[str, str]:
        """The paths that would have to be read, by their stamps."""
        return {name: path for path in paths if (name := stamp(path)) not in self._known}

    def of(self, paths: Iterable[str], keeps_each: bool = False) -> dict[str, str]:
        """By path. With `keeps_each`, a call that is cut off has not read in vain. That takes the store's lock."""
        stamps = {path: stamp(path) for path in paths}
        unread = {name: path for path, name in stamps.items() if name not in self._known}
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_READERS)) as pool:
            reading = {pool.submit(_read, path, name): name for name, path in unread.items()}
            saved = 0.0
            for count, done in enumerate(as_completed(reading), 1):
                self._known[reading[done]] = done.result()
                is_due = count == len(reading) or time.monotonic() - saved > SAVING_SECONDS
                if keeps_each and is_due and not self._read_only:
                    with self.store.locked(create=True):
                        self.save()
                    saved = time.monotonic()
        return {path: self._known[name] for path, name in stamps.items()}

    def save(self) -> None:
        """The caller holds the store's lock."""
        if self._known != self._saved and not self._read_only:
            self.store.write(_File(list(map(list, self._known.items()))[-ROOM:]), FILE)
            self._saved = dict(self._known)


def unread(files: Mapping[str, str], size: int) -> Needs:
    """Nodes that share their storage find the same stamps, so one can read for all."""
    message = "The model's files have changed during this run. Wait until they are complete, then run again."
    return Needs(Need.HASHES, message, digests.of_value(sorted(files)), list(files.values()), size)


def _read(path: str, before: str) -> str:
    # A second write within one tick of the file system's clock would leave the stamp as it is, so that tick must pass.
    changed = os.stat(path).st_ctime_ns
    tick = 0.02 if changed % 10**9 else 2.0
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
    sha = digests.of_file(path)
    if stamp(path) != before:
        raise FleetError(f"{path} changed while it was read. Wait until the model is complete, then run again.")
    return sha


def learn(store: Store, paths: Iterable[str], read_only: bool) -> dict[str, str]:
    """By path. It may take minutes, and so reads without a lock."""
    return Hashes(store, read_only).of(paths, keeps_each=True)


def for_others(store: Store, paths: Iterable[str], read_only: bool) -> dict[str, str]:
    """By stamp."""
    stamps = {path: stamp(path) for path in paths}
    return {stamps[path]: sha for path, sha in learn(store, stamps, read_only).items()}
