"""Writes that survive a power cut, and never show half a file."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from typing import Any

from .errors import Damaged


def sync(path: str) -> None:
    """Flush a file's data, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: str, mode: int = 0o755) -> None:
    """Create `path` with exactly `mode`, whatever the umask, and its missing parents open to all."""
    if os.path.isdir(path):
        return
    make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        os.mkdir(path, mode)
    os.chmod(path, mode)
    sync(os.path.dirname(path))


def set_owner(path: str, uid: int, gid: int) -> None:
    found = os.lstat(path)
    if (found.st_uid, found.st_gid) != (uid, gid):
        os.chown(path, uid, gid)


def write(path: str, data: bytes, mode: int = 0o644, owner: tuple[int, int] | None = None) -> None:
    """Replace `path` in one step. Writers of one path must exclude each other."""
    temporary = path + ".new"
    remove(temporary)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(data)
        if owner:
            set_owner(temporary, *owner)
        os.chmod(temporary, mode)
        sync(temporary)
        os.rename(temporary, path)
    except OSError:
        remove(temporary)
        raise
    sync(os.path.dirname(path))


def write_json(path: str, value: object, mode: int = 0o644) -> None:
    write(path, json.dumps(value, sort_keys=True).encode() + b"\n", mode)


def read_json(path: str) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        with open(path, "rb") as stream:
            return json.load(stream)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise Damaged(path, error) from error


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_whole(path: str) -> None:
    """Whatever is there: a file, or a folder with all that it holds. Of a link, only the link."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        remove(path)
