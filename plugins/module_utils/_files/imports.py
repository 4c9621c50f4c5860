"""A pack's `imports`: module names, globs over the files that the pack writes, and with `!` what to leave out.

A glob that begins with `?` may match nothing.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Collection, Iterable

_MODULE = re.compile(r"([\w/]+?)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)")


def files(entries: Iterable[str], written: Collection[str]) -> list[str]:
    """Those that one of the globs matches."""
    globs = [entry.lstrip("!?") for entry in entries if "/" in entry]
    found = (
        path for glob in globs for path in written if path.count("/") == glob.count("/") and fnmatchcase(path, glob)
    )
    return sorted(set(found))


def matching(entry: str, written: Collection[str]) -> list[str]:
    """The modules that one entry stands for."""
    if "/" not in entry:
        return [entry]
    return [match[1].replace("/", ".") for match in map(_MODULE.fullmatch, files([entry], written)) if match]


def expand(entries: list[str], written: list[str]) -> tuple[list[str], list[str]]:
    """The modules to import, and the globs that match none."""
    wanted = {entry: matching(entry, written) for entry in entries if not entry.startswith("!")}
    left_out = {name for entry in entries if entry.startswith("!") for name in matching(entry[1:], written)}
    names = (name for found in wanted.values() for name in found if name not in left_out)
    return list(dict.fromkeys(names)), [entry for entry, found in wanted.items() if not found and entry[0] != "?"]
