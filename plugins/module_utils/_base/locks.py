"""File locks that die with their holder."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import contextmanager
from typing import Iterator

from .errors import FleetError


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: str, timeout: float) -> Iterator[bool]:
    """Hold an exclusive lock on a folder, or on a file that is created if need be.

    Yields False if the previous holder removed it, which leaves this lock meaningless.
    """
    flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o600)
    try:
        deadline = time.monotonic() + timeout
        while not _take(descriptor):
            if time.monotonic() >= deadline:
                raise FleetError(
                    f"Another run still holds the lock on {path} after {timeout:g} s. "
                    "Wait for that run to end, then try again."
                )
            time.sleep(0.05)
        yield os.path.exists(path) and os.path.samestat(os.fstat(descriptor), os.stat(path))
    finally:
        os.close(descriptor)
