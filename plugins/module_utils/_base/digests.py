"""SHA-256 of bytes, files and JSON values."""

from __future__ import annotations

import hashlib
import json
from typing import IO, Iterator

CHUNK = 1 << 20


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK), b"")


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def of_file(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        for chunk in chunks(stream):
            digest.update(chunk)
    return digest.hexdigest()


def of_value(value: object) -> str:
    """Equal JSON values have equal digests, whatever the order of their keys."""
    return of_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
