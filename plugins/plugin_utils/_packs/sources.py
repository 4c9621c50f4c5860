"""The files that packs name: found, confined to their folder, and hashed once each."""

from __future__ import annotations

import difflib
import os
import posixpath
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Iterator, Literal, NamedTuple

from ...module_utils._base import digests, paths
from ...module_utils._base.errors import FleetError, refuse
from .._inputs import limits

OWN_PREFIX = "pack:"  # names a file in the pack's own folder although there is a payload
SKIPPED = ("__pycache__", ".git")
_WILDCARD = re.compile(r"[*?\[]")


class Source(NamedTuple):
    name: str  # relative to the pack's folder or its payload, as the pack spells it
    tail: str  # the file's own name, or its path below the named folder or below the glob's fixed start
    path: Path  # real
    sha: str


class Selection(NamedTuple):
    kind: Literal["file", "folder", "glob"]
    files: list[Source]


class Blobs:
    """All that one run may have to send, by SHA-256."""

    def __init__(self) -> None:
        self.by_sha: dict[str, Path | bytes] = {}
        self._hashes: dict[Path, str] = {}
        self._size = 0
        self._held = 0

    def _reserve(self, files: int, size: int) -> None:
        limits.check_count("The bundle of all packs", len(self._hashes) + files)
        limits.check_size("The bundle of all packs", self._size + size, limits.BUNDLE_BYTES)
        self._size += size

    def add_files(self, files: list[Path]) -> list[str]:
        """Their hashes. The limits are checked before any of them is read."""
        new = [file for file in dict.fromkeys(files) if file not in self._hashes]
        self._reserve(len(new), sum(file.stat().st_size for file in new))
        for file in new:
            self._hashes[file] = digests.of_file(str(file))
            self.by_sha.setdefault(self._hashes[file], file)
        return [self._hashes[file] for file in files]

    def add_bytes(self, data: bytes) -> str:
        sha = digests.of_bytes(data)
        if sha not in self.by_sha:
            self._reserve(0, len(data))
            what = "The text that all packs' diffs, templates and `content` make"
            limits.check_size(what, self._held + len(data), limits.HELD_BYTES, limits.USE_COPY)
            self._held += len(data)
            self.by_sha[sha] = data
        return sha


class Sources:
    """One pack's view of its folder and its payload. Methods raise FleetError."""

    def __init__(self, folder: Path, payload: Path | None, blobs: Blobs) -> None:
        self.folder = folder.resolve()
        self.payload = payload.resolve() if payload else None
        self.blobs = blobs
        self.warnings: list[str] = []
        self.for_shell: dict[str, list[str]] = {}  # what the pack's entry adds to each shell step
        self.loose_links: dict[str, str] = {}  # in a script's folders, those that lead to no source; with their text
        self.named: set[Path] = set()  # the files, folders and globs' starts that were asked for
        self.used: set[Path] = set()  # the files that they stood for
        self.copied: set[Path] = set()  # those of copy steps
        self.unlisted: dict[str, list[Path]] = {}  # the binaries that lie beside a SHA256SUMS, and are not in it

    def locate(self, src: str) -> Path:
        """The real path of one file that is read here and not sent."""
        kind, found = self._find(src)
        if len(found) != 1 or kind == "folder":
            what = "is a folder" if kind == "folder" else f"matches {', '.join(match[0] for match in found[:10])}"
            raise FleetError(f"{src!r} {what}. Name exactly one file.")
        return found[0][2]

    def file(self, src: str) -> Source:
        """One file, named by its path or by a glob with one match."""
        self.locate(src)
        return self.select(src).files[0]

    def select(self, src: str, whole: bool = True) -> Selection:
        """A file, all files below a folder, or the files that a glob matches; in a stable order, and never none.

        Unless it must be `whole`, a folder's links that cannot be followed are noted in `loose_links`.
        """
        kind, found = self._find(src, whole)
        try:
            hashes = self.blobs.add_files([path for __, __, path in found])
        except OSError as error:
            raise FleetError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
        return Selection(kind, [Source(*entry, sha) for entry, sha in zip(found, hashes)])

    def exists(self, src: str) -> bool:
        """Whether `src` stands for anything, usable or not."""
        base, name = self._split(src)
        return os.path.lexists(base / name) or any(True for __ in _glob(base, "", name.split("/")))

    def _split(self, src: str) -> tuple[Path, str]:
        own = src.startswith(OWN_PREFIX)
        name = src[len(OWN_PREFIX) :] if own else src
        base = self.folder if own or not self.payload else self.payload
        if name in (".", "./"):
            return base, ""
        try:
            return base, paths.relative(name)
        except FleetError:
            raise FleetError(
                f"{src!r} leaves {base}. Use a relative path without '..'; "
                "to use files from elsewhere, give their folder as the pack's payload."
            ) from None

    def _find(
        self, src: str, whole: bool = True
    ) -> tuple[Literal["file", "folder", "glob"], list[tuple[str, str, Path]]]:
        base, name = self._split(src)
        kind: Literal["file", "folder", "glob"]
        try:
            if os.path.lexists(base / name):
                named = _confined(base, name)
                kind, start = ("folder", name) if named.is_dir() else ("file", posixpath.dirname(name))
                names = _walk(base, name, (), whole) if kind == "folder" else iter([name])
            else:
                kind, start = "glob", posixpath.dirname(_WILDCARD.split(name)[0])
                named = (base / start).resolve()
                names = _glob(base, "", name.split("/"))
            distinct: set[str] = set()
            for each in names:
                distinct.add(each)
                limits.check_count(repr(src), len(distinct))
        except OSError as error:
            raise FleetError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
        found, problems = [], []
        for each in sorted(distinct):
            try:
                found.append((each, each[len(start) :].lstrip("/"), _regular(base, each)))
            except FleetError as error:
                if whole or kind != "folder" or _is_lost(base, each):
                    problems.append(str(error))
                elif (base / each).is_symlink():
                    self.loose_links[each] = os.readlink(base / each)
        refuse(f"{src!r} cannot be used.", problems)
        if not found:
            raise FleetError(self._nothing(base, name, kind))
        self.named.add(named)
        self.used.update(path for __, __, path in found)
        return kind, found

    def _nothing(self, base: Path, name: str, kind: str) -> str:
        if kind == "folder":
            return f"The folder {base / name} holds no file. Fill it, or remove the step."
        if _WILDCARD.search(name):
            found = f"No file in {base} matches {name!r}."
        else:
            found = f"{base / name} does not exist."
            parent = (base / name).parent
            siblings = os.listdir(parent) if os.path.isdir(parent) and os.access(parent, os.R_OK) else []
            for nearest in difflib.get_close_matches(posixpath.basename(name), siblings, n=1, cutoff=0.8):
                return f"{found} Did you mean {nearest!r}?"
        if base == self.payload:
            return f"{found} Check that the payload is the top of the right checkout, at a revision that has it."
        return f"{found} Correct the path, or give the folder that holds it as the pack's payload."


def _is_lost(base: Path, name: str) -> bool:
    """A relative link to something beside the payload. Any other link means on the node what it means here."""
    link = base / name
    is_relative = link.is_symlink() and not os.path.isabs(os.readlink(link))
    return is_relative and os.path.exists(link) and not link.resolve().is_relative_to(base)


def _confined(base: Path, name: str) -> Path:
    real = os.path.realpath(base / name)
    if not paths.is_within(real, str(base)):
        raise FleetError(f"{base / name} is a link to {real}, outside {base}. Put the file itself there.")
    return Path(real)


def _regular(base: Path, name: str) -> Path:
    real = _confined(base, name)
    if not os.path.exists(real):
        raise FleetError(f"{base / name} is a link that leads to no file. Repair it or remove it.")
    if not real.is_file():
        raise FleetError(f"{base / name} is not a regular file. Remove it, or name the other files one by one.")
    return real


def _entries(base: Path, folder: str) -> list[tuple[str, os.DirEntry[str]]]:
    with os.scandir(_confined(base, folder)) as entries:
        return [(posixpath.join(folder, entry.name), entry) for entry in entries if entry.name not in SKIPPED]


def _walk(base: Path, folder: str, above: tuple[Path, ...], whole: bool) -> Iterator[str]:
    real = _confined(base, folder)
    if real in above:
        raise FleetError(f"{base / folder} is a link to {real}, a folder that holds it. Remove the link.")
    for name, entry in _entries(base, folder):
        leads = Path(os.path.realpath(entry)) if entry.is_symlink() else real / entry.name
        if os.path.isdir(entry) and (whole or (leads.is_relative_to(base) and not real.is_relative_to(leads))):
            yield from _walk(base, name, (*above, real), whole)
        else:
            yield name


def _glob(base: Path, name: str, parts: list[str]) -> Iterator[str]:
    """As in a shell: a wildcard skips hidden names, and `**` follows no link. Only what could match is listed."""
    if not parts:
        if os.path.lexists(base / name) and not os.path.isdir(base / name):
            yield name
    elif not _WILDCARD.search(parts[0]):
        yield from _glob(base, posixpath.join(name, parts[0]), parts[1:])
    elif os.path.isdir(base / name):
        if parts[0] == "**":
            yield from _glob(base, name, parts[1:] or ["*"])
        for child, entry in _entries(base, name):
            if entry.name.startswith(".") and not parts[0].startswith("."):
                continue
            if parts[0] == "**":
                if entry.is_dir(follow_symlinks=False):
                    yield from _glob(base, child, parts)
            elif fnmatchcase(entry.name, parts[0]):
                yield from _glob(base, child, parts[1:])
