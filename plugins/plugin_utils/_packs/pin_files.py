"""Adds lines to a pack's pins.sha256."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

from ...module_utils._base import durable, locks, paths
from ...module_utils._base.errors import FleetError
from .._inputs import limits, text
from . import checksums, manifest

LOCK_TIMEOUT = 60


def _line(sha: str, path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    mark = "" if escaped == path else "\\"
    return f"{mark}{sha}  {escaped}\n"


def extend(folder: Path, pins: Mapping[str, Sequence[str]], check_mode: bool) -> Path | None:
    """Append the pins that the file lacks, keeping its comments. Returns the file if it lacked any."""
    file = folder / manifest.PINS
    with locks.locked(str(folder), LOCK_TIMEOUT):  # every host adds its own
        known = checksums.read(file, paths.target) if file.exists() else {}
        lines = [
            _line(sha, paths.shown(path))
            for path in sorted(pins)
            for sha in pins[path]
            if sha not in known.get(path, [])
        ]
        if lines and not check_mode:
            before = text.read(file, limits.CHECKSUMS_BYTES).rstrip().replace("\r\n", "\n") if file.exists() else ""
            try:
                durable.write(str(file), "".join([before, "\n" * bool(before), *lines]).encode())
            except OSError as error:
                raise FleetError(
                    f"Cannot write {file}: {error.strerror}. Copy the pack to a folder of yours."
                ) from error
    return file if lines else None
