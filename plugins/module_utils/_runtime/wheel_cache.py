"""The wheels that a node has received, as wheels/SHA256/NAME, so that the next lock costs only those that differ."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from typing import Collection

from .._base import digests, durable
from .._base.errors import FleetError
from .._store.blobs import copy_hashing
from .._store.store import Store

FOLDER = "wheels"


class WheelCache:
    """Nothing is synced: a wheel is hashed before each use, and one that is damaged is sent again."""

    def __init__(self, store: Store) -> None:
        self.folder = store.path(FOLDER)

    def find(self, sha: str) -> str | None:
        folder = os.path.join(self.folder, sha)
        return next((os.path.join(folder, name) for name in _names(folder)), None)

    def named(self, name: str) -> list[str]:
        return [sha for sha in _names(self.folder) if name in _names(os.path.join(self.folder, sha))]

    def sound(self, shas: Collection[str]) -> dict[str, str]:
        """The file's name for each of `shas` that is here."""
        found = {sha: self.find(sha) for sha in _names(self.folder) if sha in shas}
        return {sha: os.path.basename(path) for sha, path in found.items() if path and digests.of_file(path) == sha}

    def take(self, upload: str, name: str, sha: str) -> None:
        folder = os.path.join(self.folder, sha)
        if os.path.isdir(folder):
            shutil.rmtree(folder)
        durable.make_folder(folder)
        try:
            with open(upload, "rb") as source, open(os.path.join(folder, name), "wb") as target:
                if copy_hashing(source, target) != sha:
                    raise FleetError(f"{name} was damaged in transfer, and nothing was stopped. Run again.")
        except (OSError, FleetError):
            shutil.rmtree(folder)
            raise
        with suppress(PermissionError):  # under `become` it is another user's, and goes when the task ends
            os.unlink(upload)

    def collect(self, kept: Collection[str]) -> None:
        for sha in set(_names(self.folder)).difference(kept):
            shutil.rmtree(os.path.join(self.folder, sha))


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
