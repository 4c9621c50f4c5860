"""Compilers do not give the same bytes twice. Of two builds of the same thing, a node keeps the one that it has."""

from __future__ import annotations

import re
import struct
from functools import cached_property

from .._base import digests
from .._store import entries, releases
from .._store.blobs import MEMO
from . import elf
from .spec import ScriptStep
from .tree import Tree

_PROSE = (".md", ".rst")
# A here-document may hold C, whose directives look like comments.
_COMMENT = re.compile(rb"\s*(#(?!!|\s*(include|define|undef|if|ifdef|ifndef|elif|else|endif|pragma)\b).*)?")
_LOADED, _NOTE, _NO_BITS = 2, 7, 8


def sources(step: ScriptStep, tree: Tree) -> dict[str, str]:
    """A digest of each of the script's files that can bear on a binary, whatever its comments say."""
    found = {name: sha for name, sha in step["files"].items() if not name.endswith(_PROSE)}
    for name, sha in found.items():
        if name == step["main"] or name.endswith(".sh"):
            lines = tree.blobs.read(sha).splitlines()
            found[name] = digests.of_bytes(b"\n".join(line for line in lines if not _COMMENT.fullmatch(line)))
    return found


def _code(file: str) -> list[tuple[object, ...]] | None:
    """What the loader maps of a 64-bit library: neither its build id, nor the paths in its debug symbols."""
    with open(file, "rb") as stream:
        data = stream.read()
    if not data.startswith(b"\x7fELF\2\1"):
        return None
    try:
        start, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
        sections = [struct.unpack_from("<4xIQQQQ", data, start + size * index) for index in range(count)]
    except struct.error:
        return None
    return [
        (kind, flags, address, length, b"" if kind == _NO_BITS else data[offset : offset + length])
        for kind, flags, address, offset, length in sections
        if flags & _LOADED and kind != _NOTE
    ] or None


class Builds:
    """A release notes, among the names that it keeps, which recipe gave each of its binaries."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    @cached_property
    def _releases(self) -> list[releases.Contents]:
        return releases.newest_first(self.tree.survey.store)

    def settle(self, recipe: str, path: str, sha: str) -> str:
        """The hash of the binary to install, where a script has built `sha`."""
        blobs = self.tree.blobs
        if not elf.describe(blobs.path(sha)):
            return sha
        earlier = [(each, noted) for each, noted in self._earlier(recipe, path) if blobs.find(each)]
        chosen = next((each for each, noted in earlier if noted), None)
        if chosen is None:
            code = _code(blobs.path(sha))
            chosen = next((each for each, __ in earlier if code and _code(blobs.path(each)) == code), sha)
        self.tree.kept.update((self._note(recipe, path, chosen), chosen))
        return chosen

    def _earlier(self, recipe: str, path: str) -> list[tuple[str, bool]]:
        base, relative = self.tree.locate(path)
        found = []
        for release in self._releases:
            file = release.roots[base.path]["files"].get(relative) if base.path in release.roots else None
            sha = entries.sha(file["current"]) if file else None
            if sha:
                found.append((sha, self._note(recipe, path, sha) in release.blobs))
        return found

    @staticmethod
    def _note(recipe: str, path: str, sha: str) -> str:
        return MEMO + digests.of_value([recipe, path, sha])
