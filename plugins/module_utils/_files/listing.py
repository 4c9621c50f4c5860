"""What a view of packages held when it was made: the hash of each file, kept beside the folder of packages."""

from __future__ import annotations

import os
from typing import Dict, List, Union

from .._base import digests, durable
from .._base.errors import Damaged
from .._store import entries
from .base import walk

Listing = Dict[str, List[Union[int, str]]]  # size, time and hash, by path


def exists(packages: str) -> bool:
    return os.path.exists(_file(packages))


def write(packages: str) -> None:
    known = _read(packages)
    found = ((path, _describe(os.path.join(packages, path), known.get(path))) for path in walk(packages))
    listing = {path: entry for path, entry in found if entry}
    if listing != known or not listing:
        durable.write_json(_file(packages), listing)


def differing(packages: str) -> list[str]:
    """The listed paths that have another content now, or none."""
    now = ((path, entry, _describe(os.path.join(packages, path), entry)) for path, entry in _read(packages).items())
    return sorted(path for path, entry, found in now if not found or found[-1] != entry[-1])


def _file(packages: str) -> str:
    return os.path.join(os.path.dirname(packages), "files.json")


def _read(packages: str) -> Listing:
    try:
        return durable.read_json(_file(packages)) or {}
    except Damaged:  # the next switch to the view writes it again
        return {}


def _describe(path: str, known: list[int | str] | None) -> list[int | str] | None:
    """A file is read only if its size or time is not the known one. An image keeps only whole seconds."""
    found = entries.regular(path)
    if found is None:
        return None
    summary = [found.st_size, int(found.st_mtime)]
    return known if known and known[:2] == summary else [*summary, digests.of_file(path)]
