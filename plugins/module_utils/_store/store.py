"""The state folder: its layout, its lock and its format version."""

from __future__ import annotations

import itertools
import os
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterable, Iterator, TypeVar

from .._base import durable, locks
from .._base.errors import Damaged, FleetError
from . import codec
from .blobs import Blobs
from .records import FORMAT, SERVICE_FORMAT, State

LOCK_TIMEOUT = 600
MAX_MISSES = 100
_T = TypeVar("_T")


def read_record(path: str, keys: Iterable[str] = ()) -> Any:
    """A record of ours that has these keys, or None if there is no such file. One of a newer format is refused."""
    if not os.path.exists(path):
        return None
    record = durable.read_json(path)
    if record is None and not os.path.exists(path):  # not every reader holds the lock
        return None
    found = record.get("format") if isinstance(record, dict) else None
    if isinstance(found, int) and found > SERVICE_FORMAT:
        raise FleetError(
            f"{path} has state format {found}, and this release of fleetops.vllm reads format "
            f"{SERVICE_FORMAT}. Upgrade the collection. Nothing was changed."
        )
    if found not in (FORMAT, SERVICE_FORMAT) or not all(key in record for key in keys):
        raise Damaged(path, "it lacks fields that fleetops.vllm wrote")
    return record


def decoded(kind: type[_T], record: object, path: str) -> _T:
    try:
        return codec.decode(kind, record)
    except codec.Malformed as error:
        raise Damaged(path, error) from error


class Store:
    def __init__(self, folder: str) -> None:
        if not os.path.isabs(folder):
            raise FleetError(f"The state folder {folder!r} is a relative path. Give an absolute one.")
        self.folder = os.path.realpath(folder)
        if os.path.exists(self.folder) and not os.path.isdir(self.folder):
            raise FleetError(f"The state folder {folder} is a file. Move it away, or name another folder.")

    def path(self, *parts: str) -> str:
        return os.path.join(self.folder, *parts)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path("state.json"))

    @property
    def interrupted(self) -> bool:
        """Whether a commit has begun and not ended."""
        return os.path.exists(self.path("journal.json"))

    def read(self, kind: type[_T], *parts: str, migrate: Callable[[Any], object] = dict) -> _T | None:
        record = read_record(self.path(*parts))
        return None if record is None else decoded(kind, migrate(record), self.path(*parts))

    def read_disposable(self, kind: type[_T], *parts: str, migrate: Callable[[Any], object] = dict) -> _T | None:
        """For a record that the next run can make again: one that is damaged counts as none."""
        try:
            return self.read(kind, *parts, migrate=migrate)
        except Damaged:
            return None

    def write(self, record: Any, *parts: str, mode: int = 0o644) -> None:
        durable.make_folder(os.path.dirname(self.path(*parts)))
        durable.write_json(self.path(*parts), {"format": FORMAT, **codec.encode(record)}, mode)

    def load(self) -> State:
        state: State | None = read_record(self.path("state.json"), State.__annotations__)
        return state or {
            "format": FORMAT,
            "id": uuid.uuid4().hex,
            "commit": None,
            "roots": {},
            "patched": [],
            "service": None,
        }

    def save(self, state: State) -> None:
        self.write(state, "state.json")

    @contextmanager
    def locked(self, create: bool, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
        """Exclude other runs. The lock is on the folder itself, so taking it writes nothing.

        With `create`, a missing folder is made, and removed again if it stays empty.
        """
        misses = itertools.count()
        while create or os.path.isdir(self.folder):
            made = not os.path.isdir(self.folder)
            with ExitStack() as held:
                try:
                    if create:
                        durable.make_folder(self.folder)
                    # The slash keeps `locked` from making a file, should the folder be gone by then.
                    if not held.enter_context(locks.locked(self.folder + "/", timeout)):
                        continue
                except (FileNotFoundError, IsADirectoryError):
                    if next(misses) == MAX_MISSES:
                        raise
                    continue  # the run that made it has just removed it
                try:
                    yield
                finally:
                    if made and not os.listdir(self.folder):
                        os.rmdir(self.folder)
                return
        yield

    @contextmanager
    def blobs(self) -> Iterator[Blobs]:
        with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as scratch:
            yield Blobs(self.path("blobs"), scratch)
