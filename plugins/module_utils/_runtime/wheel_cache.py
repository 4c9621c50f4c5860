"""The wheels that a node has received, as wheels/SHA256/NAME, so that the next lock costs only those that differ."""

from __future__ import annotations

import os
import shutil
from typing import Collection, Mapping

from .._base import digests, durable, paths
from .._store.parcels import Inbox, Receipt
from .._store.store import Store

FOLDER = "wheels"
_PART = ".part"


class WheelCache:
    """A wheel is hashed before each use, and one that is damaged is sent again."""

    def __init__(self, store: Store) -> None:
        self.folder = store.path(FOLDER)
        self.inbox = Inbox(self.folder, _PART)

    def find(self, sha: str) -> str | None:
        folder = os.path.join(self.folder, sha)
        return next((os.path.join(folder, name) for name in paths.names(folder)), None)

    def named(self, name: str) -> list[str]:
        return [sha for sha in paths.names(self.folder) if name in paths.names(os.path.join(self.folder, sha))]

    def sound(self, shas: Collection[str]) -> dict[str, str]:
        """The file's name for each of `shas` that is here."""
        found = {sha: self.find(sha) for sha in paths.names(self.folder) if sha in shas}
        return {sha: os.path.basename(path) for sha, path in found.items() if path and digests.of_file(path) == sha}

    def take(self, parcel: str, names: Mapping[str, str]) -> Receipt:
        """`names` has the file's name for each hash."""
        whole, receipt = self.inbox.verify(self.inbox.unpack(parcel))
        for sha in whole:
            self._delete(sha)
            durable.make_folder(os.path.join(self.folder, sha))
            os.rename(self.inbox.path(sha), os.path.join(self.folder, sha, names[sha]))
        return receipt

    def begun(self) -> dict[str, int]:
        """By hash, how many bytes have arrived of those that are not whole."""
        parts = (name for name in paths.names(self.folder) if name.endswith(_PART))
        return {name[: -len(_PART)]: os.path.getsize(os.path.join(self.folder, name)) for name in parts}

    def collect(self, kept: Collection[str]) -> None:
        for name in set(paths.names(self.folder)).difference(kept):
            self._delete(name)

    def _delete(self, name: str) -> None:
        path = os.path.join(self.folder, name)
        shutil.rmtree(path) if os.path.isdir(path) else durable.remove(path)
