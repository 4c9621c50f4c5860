"""System calls that Python 3.8's `os` lacks."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=None)
def ctypes() -> Any:
    """Imported on use: a Python that was built without libffi can do everything but run scripts."""
    import ctypes as module

    return module


@lru_cache(maxsize=None)
def _libc() -> Any:
    return ctypes().CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> None:
    """Call a function of the C library that returns -1 for an error."""
    words = (
        os.fsencode(each) if isinstance(each, str) else ctypes().c_long(each) if isinstance(each, int) else each
        for each in arguments
    )
    if getattr(_libc(), name)(*words) == -1:
        number = ctypes().get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
