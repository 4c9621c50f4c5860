"""A pack's `imports`: module names, globs over the files that the pack writes, and with `!` what to leave out."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Iterable

_MODULE = re.compile(r"([\w/]+?)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)")


def matching(entry: str, written: Iterable[str]) -> list[str]:
    """The modules that one entry stands for."""
    if "/" not in entry:
        return [entry]
    found = (path for path in sorted(written) if fnmatchcase(path, entry) and path.count("/") == entry.count("/"))
    return [match[1].replace("/", ".") for match in map(_MODULE.fullmatch, found) if match]


def expand(entries: list[str], written: list[str]) -> tuple[list[str], list[str]]:
    """The modules to import, and the globs that match none."""
    wanted = {entry: matching(entry, written) for entry in entries if not entry.startswith("!")}
    left_out = {name for entry in entries if entry.startswith("!") for name in matching(entry[1:], written)}
    names = (name for found in wanted.values() for name in found if name not in left_out)
    return list(dict.fromkeys(names)), [entry for entry, found in wanted.items() if not found]
