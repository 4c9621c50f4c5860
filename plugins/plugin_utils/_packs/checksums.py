"""`pins.sha256` and `SHA256SUMS`: what sha256sum, shasum, BSD's sha256 and openssl write."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from ...module_utils._base import durable, locks, paths
from ...module_utils._base.errors import FleetError, refuse
from .._inputs import limits, text

_PLAIN = re.compile(r"(?P<sha>[0-9a-f]{64})[ \t\u00a0]+\*?(?P<path>.+)", re.IGNORECASE)
_TAGGED = re.compile(r"SHA2?-?256 ?\((?P<path>.+)\) ?= ?(?P<sha>[0-9a-f]{64})", re.IGNORECASE)
_ESCAPES = {"n": "\n", "r": "\r", "\\": "\\"}
_OTHER_HASHES = {32: "an MD5", 40: "a SHA-1", 128: "a SHA-512"}
PINS = "pins.sha256"
LOCK_TIMEOUT = 60


def _entry(line: str) -> tuple[str, str]:
    escaped = line.startswith("\\")  # sha256sum's sign for a name with a backslash or a line break
    match = _PLAIN.fullmatch(line[escaped:]) or _TAGGED.fullmatch(line[escaped:])
    if not match:
        digits = len(line) - len(line.lstrip("0123456789abcdefABCDEF"))
        found = f"{_OTHER_HASHES[digits]} hash" if digits in _OTHER_HASHES else repr(line[:120])
        raise FleetError(f"expected 64 hex digits, a space and a path, found {found}. Write the line with sha256sum.")
    if escaped:
        path = re.sub(r"\\([nr\\])", lambda escape: _ESCAPES[escape[1]], match["path"])
    else:
        path = match["path"].replace("\\", "/")  # a bare backslash is Windows's separator
    return path, match["sha"].lower()


def _lines(content: str) -> Iterator[str]:
    """A line ends with LF, with CR, or with the CRs that a double conversion leaves before an LF."""
    for line in io.StringIO(content, newline="\n"):
        yield from line.rstrip("\r\n").split("\r")


def read(file: Path, clean: Callable[[str], str]) -> dict[str, list[str]]:
    """Each listed path, passed through `clean`, with its distinct hashes."""
    listed: dict[str, dict[str, None]] = {}
    problems = []
    for number, raw in enumerate(_lines(text.read(file, limits.CHECKSUMS_BYTES)), 1):
        line = raw.lstrip("\ufeff").strip()  # files joined by `cat` have a mark each
        if not line or line.startswith("#"):
            continue
        try:
            path, sha = _entry(line)
            listed.setdefault(clean(path), {})[sha] = None
        except FleetError as error:
            problems.append(f"{file}, line {number}: {error}")
        if len(problems) == 20:
            problems.append(f"{file} was not read beyond line {number}.")
            break
        limits.check_count(str(file), len(listed))
    refuse(f"{file} cannot be read.", problems)
    return {path: list(hashes) for path, hashes in listed.items()}


def _line(sha: str, path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    mark = "" if escaped == path else "\\"
    return f"{mark}{sha}  {escaped}\n"


def add_pins(folder: Path, pins: Mapping[str, Sequence[str]], check_mode: bool) -> Path | None:
    """Append the pins that the file lacks, keeping its comments. Returns the file if it lacked any."""
    file = folder / PINS
    with locks.locked(str(folder), LOCK_TIMEOUT):  # every host adds its own
        known = read(file, paths.target) if file.exists() else {}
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
