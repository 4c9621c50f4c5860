"""Content by its SHA-256, and remembered results by the hash of their inputs."""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import tempfile
from typing import IO, Any, Iterable

from .._base import digests, durable
from .._base.errors import Damaged, FleetError
from . import parcels

MEMO = "memo-"


def copy_hashing(source: IO[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in digests.chunks(source):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


class Blobs:
    """Reads from the store and a scratch folder, and writes to scratch alone until `keep` is called.

    That is how check mode, and a plan that fails, leave nothing behind.
    """

    def __init__(self, folder: str, scratch: str) -> None:
        self.folder = folder
        self.scratch = scratch

    def find(self, name: str) -> str | None:
        candidates = (os.path.join(folder, name) for folder in (self.scratch, self.folder))
        return next((path for path in candidates if os.path.exists(path)), None)

    def path(self, sha: str) -> str:
        path = self.find(sha)
        if path is None:
            raise FleetError(
                f"{os.path.join(self.folder, sha)} is missing. Restore the state folder from a backup, "
                "or reinstall the package and deploy again."
            )
        return path

    def missing(self, shas: Iterable[str]) -> list[str]:
        return sorted(sha for sha in set(shas) if not self.find(sha))

    def read(self, sha: str) -> bytes:
        content = io.BytesIO()
        self.copy_into(sha, content)
        return content.getvalue()

    def check(self, sha: str) -> None:
        """Refuse content that is missing or damaged."""
        with open(os.devnull, "wb") as nowhere:
            self.copy_into(sha, nowhere)

    def copy_into(self, sha: str, target: IO[bytes]) -> None:
        path = self.path(sha)
        with open(path, "rb") as source:
            found = copy_hashing(source, target)
        if found != sha:
            raise FleetError(
                f"{path} is damaged: its SHA-256 is {found}. Delete it and run again, which resends a pack's file. "
                "If it was an original, restore it from a backup or reinstall the package."
            )

    def add(self, source: IO[bytes]) -> str:
        with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as target:
            sha = copy_hashing(source, target)
        os.rename(target.name, os.path.join(self.scratch, sha))
        return sha

    def add_bytes(self, data: bytes) -> str:
        sha = digests.of_bytes(data)
        return sha if self.find(sha) else self.add(io.BytesIO(data))

    def add_file(self, path: str, sha: str) -> None:
        """Take a copy of a file whose hash is known, unless its content is here already."""
        if not self.find(sha):
            with open(path, "rb") as source:
                if self.add(source) != sha:
                    raise FleetError(f"{path} changed while it was being read. Stop what writes to it, and run again.")

    def receive(self, parcel: str) -> list[str]:
        """Takes a parcel of whole files, and returns their hashes."""
        shas = []

        def take(piece: parcels.Piece, content: IO[bytes]) -> None:
            if self.add(content) != piece.sha:
                raise parcels.damaged(f"{piece.sha} does not match its hash")
            shas.append(piece.sha)

        parcels.read(parcel, take)
        return shas

    def receive_made(self, parcel: str) -> Any:
        """Takes what another node has made with `parcels.for_others`, and returns its index."""
        return json.loads(self.read(self.receive(parcel)[0]))

    def recall(self, key: str) -> Any:
        path = self.find(MEMO + key)
        try:
            return durable.read_json(path) if path else None
        except Damaged:  # the result is computed again
            return None

    def remember(self, key: str, value: object) -> None:
        with open(os.path.join(self.scratch, MEMO + key), "w", encoding="utf-8") as stream:
            json.dump(value, stream)

    def keep(self, names: Iterable[str]) -> None:
        """Move these from scratch into the store. A name appears there only once its content is on the disk."""
        fresh = [name for name in set(names) if os.path.exists(os.path.join(self.scratch, name))]
        if not fresh:
            return
        durable.make_folder(self.folder, 0o700)
        for name in fresh:
            _move(os.path.join(self.scratch, name), os.path.join(self.folder, name + ".new"))
        for name in fresh:
            durable.sync(os.path.join(self.folder, name + ".new"))
        for name in fresh:
            os.rename(os.path.join(self.folder, name + ".new"), os.path.join(self.folder, name))
        durable.sync(self.folder)


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with open(source, "rb") as reader, open(target, "wb") as writer:
            copy_hashing(reader, writer)
        os.unlink(source)
