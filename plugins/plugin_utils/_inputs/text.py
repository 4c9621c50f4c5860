"""Text files as editors and shells save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from ...module_utils._base.errors import FleetError
from . import limits

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # starts like UTF-16's mark
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_bytes(path: Path, limit: int, advice: str = limits.CHECK_NAME) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise FleetError(f"{path} is not a regular file. Put a text file there.")
        limits.check_size(str(path), path.stat().st_size, limit, advice)
        return path.read_bytes()
    except OSError as error:
        raise FleetError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from error


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    return next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)


def decode(data: bytes, name: str) -> str:
    encoding = marked_encoding(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FleetError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid in this file's encoding. "
            "Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise FleetError(f"{name} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text


def read(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), str(path))
