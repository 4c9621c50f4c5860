"""Built kernels by cache key. An entry appears whole, through one rename, and its result never changes."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from typing import Collection, ContextManager, Iterator

from ..._base import digests, durable, locks, paths
from ..._base.errors import Damaged, FleetError
from ..._store import codec, parcels
from ..._store.blobs import Blobs
from .spec import Result

_SHA = re.compile(r"[0-9a-f]{64}")
_RESULT = "result.json"
LOCK_TIMEOUT = 4 * 3600.0


def _is_whole(folder: str, result: Result) -> bool:
    paths = {os.path.join(folder, file["sha"]): file["sha"] for file in result["files"]}
    return all(os.path.isfile(path) and digests.of_file(path) == sha for path, sha in paths.items())


class Cache:
    """Creates nothing until something is stored."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def entry(self, key: str) -> str:
        if not _SHA.fullmatch(key):
            raise FleetError(f"{key!r} is no kernel's cache key, which is a SHA-256 in lower case.")
        return os.path.join(self.folder, key)

    def result(self, key: str) -> Result | None:
        """None if the kernel has yet to be built, or built again because its entry was damaged."""
        try:
            result = codec.decode(Result, durable.read_json(os.path.join(self.entry(key), _RESULT)))
        except (Damaged, codec.Malformed):
            return None
        return result if _is_whole(self.entry(key), result) else None

    def file(self, key: str, sha: str) -> str:
        return os.path.join(self.entry(key), sha)

    def keys(self) -> list[str]:
        return [name for name in paths.names(self.folder) if _SHA.fullmatch(name)]

    def locked(self, key: str, timeout: float = LOCK_TIMEOUT) -> ContextManager[object]:
        """Keys share 256 lock files, so that none need ever be deleted under someone who waits for it."""
        durable.make_folder(os.path.join(self.folder, "locks"))
        return locks.locked(os.path.join(self.folder, "locks", key[:2]), timeout)

    def _remove_workspaces(self, key: str) -> None:
        for name in paths.names(self.folder):
            if name.startswith(key + "."):
                # The compiler of a killed build may still write here. Its folder goes the next time.
                shutil.rmtree(os.path.join(self.folder, name), ignore_errors=True)

    @contextmanager
    def workspace(self, key: str) -> Iterator[str]:
        """A private folder for the holder of the key's lock. Clears away what killed builds left."""
        self._remove_workspaces(key)
        try:
            yield tempfile.mkdtemp(prefix=key + ".", dir=self.folder)
        finally:
            self._remove_workspaces(key)

    def publish(self, key: str, folder: str, result: Result) -> None:
        """Make `folder`, which lies in a workspace and holds the result's files by hash, the key's entry."""
        for name in os.listdir(folder):
            os.chmod(os.path.join(folder, name), 0o755)
            durable.sync(os.path.join(folder, name))
        durable.write_json(os.path.join(folder, _RESULT), result)
        os.chmod(folder, 0o755)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.entry(key))
        os.rename(folder, self.entry(key))
        durable.sync(self.folder)

    def export(self, key: str) -> str:
        """An entry for other nodes, as `parcels.for_others` gives it."""
        result = self.result(key)
        if result is None:
            raise FleetError(f"{self.entry(key)} holds no whole kernel to pass on. Deploy again to build it.")
        return parcels.for_others({key: result}, {file["sha"]: self.file(key, file["sha"]) for file in result["files"]})

    def receive(self, key: str, parcel: str, blobs: Blobs) -> None:
        """Take in what another node exported."""
        result = blobs.receive_made(parcel).get(key)
        shas = {file["sha"] for file in result["files"]} if result else set()
        if not result or not all(map(_SHA.fullmatch, shas)) or blobs.missing(shas):
            raise parcels.damaged(f"kernel {key} is not whole")
        with self.locked(key), self.workspace(key) as workspace:
            if self.result(key):
                return
            folder = os.path.join(workspace, "entry")
            os.mkdir(folder)
            for sha in shas:
                with open(os.path.join(folder, sha), "wb") as target:
                    blobs.copy_into(sha, target)
            self.publish(key, folder, result)

    def collect(self, keep: Collection[str]) -> None:
        """Delete every other entry, and what killed builds left. A build that is still running is left alone."""
        for key in {name[:64] for name in paths.names(self.folder) if _SHA.match(name)}:
            with suppress(FleetError), self.locked(key, timeout=0):
                if key not in keep and os.path.isdir(self.entry(key)):
                    os.rename(self.entry(key), os.path.join(tempfile.mkdtemp(prefix=key + ".", dir=self.folder), "old"))
                self._remove_workspaces(key)
