"""Reads a user's file, within a limit."""

from __future__ import annotations

from pathlib import Path

from ...module_utils._base.errors import FleetError
from . import limits


def read_bytes(path: Path, limit: int, advice: str = limits.CHECK_NAME) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise FleetError(f"{path} is not a regular file. Put a text file there.")
        limits.check_size(str(path), path.stat().st_size, limit, advice)
        return path.read_bytes()
    except OSError as error:
        raise FleetError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from error


def read(path: Path, limit: int, advice: str = limits.CHECK_NAME) -> str:
    try:
        return read_bytes(path, limit, advice).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FleetError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not UTF-8. Save the file as UTF-8."
        ) from error
