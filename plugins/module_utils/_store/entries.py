"""What is at a path now."""

from __future__ import annotations

import os
import stat
from typing import Iterator

from .._base import digests
from .records import Access, Entry


def join(root: str, relative: str) -> str:
    return os.path.join(root, relative) if relative else root


def parents(relative: str) -> Iterator[str]:
    """The folders above a path, up to the root itself, which is ""."""
    while relative:
        relative = os.path.dirname(relative)
        yield relative


def access(path: str) -> Access:
    found = os.stat(path)
    return {"mode": stat.S_IMODE(found.st_mode), "uid": found.st_uid, "gid": found.st_gid}


def about(path: str) -> os.stat_result | None:
    """Of a link, and not of what it leads to. None if nothing is there."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def regular(path: str) -> os.stat_result | None:
    """Of the regular file at `path`. Anything else, a link included, is None."""
    found = about(path)
    return found if found and stat.S_ISREG(found.st_mode) else None


def observe(path: str) -> Entry | None:
    found = regular(path)
    if found is None:
        return None
    return {"sha": digests.of_file(path), "mode": stat.S_IMODE(found.st_mode), "uid": found.st_uid, "gid": found.st_gid}


def sha(entry: Entry | None) -> str | None:
    return entry["sha"] if entry else None
