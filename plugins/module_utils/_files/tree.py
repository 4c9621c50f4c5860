"""The files as the packs' steps see them: the vendor's originals under the results of earlier steps."""

from __future__ import annotations

import os
from typing import Callable, Iterable, NamedTuple

from .._base import paths
from .._base.errors import FleetError
from .._store.blobs import MEMO, Blobs
from .._store.records import ViewedRecord
from .base import Base
from .survey import InterpreterSurvey

NEW_FILE_MODE = 0o644


class Staged(NamedTuple):
    sha: str
    mode: int


def portable_mode(mode: int) -> int:
    """The mode for a file that a script or a wheel made: readable by the service, whatever the umask was."""
    return 0o755 if mode & 0o100 else NEW_FILE_MODE


class Tree:
    """One root of each package. Where a package has several, tree N holds its Nth.

    Nothing here writes to a root: results go to `blobs`, and are listed in `staged` by target path.
    """

    def __init__(self, survey: InterpreterSurvey, blobs: Blobs, index: int, beside: list[str]) -> None:
        self.survey = survey
        self.blobs = blobs
        self.index = index
        self.beside = beside
        self.bases: dict[str, Base] = {}
        self.staged: dict[str, Staged | None] = {}
        self.from_wheel: set[str] = set()  # paths that a wheel step has replaced or removed; they need no pin
        self.versions: dict[str, tuple[str, str]] = {}  # by top-level name: a wheel's distribution and version
        self.carried: dict[str, ViewedRecord] = {}  # the scripts' payloads, by their views
        self.kept: set[str] = set()  # what the store must keep, for the next run to reuse a result
        # Told of each path that a step sets, and whether that changes it.
        self.on_touch: Callable[[str, bool], None] = lambda path, changes: None
        self._staged_folders: set[str] = set()

    def base(self, top: str) -> Base:
        if top not in self.bases:
            found = self.survey.named(top)
            if top == paths.MODEL:
                self.bases[top] = self.survey.model_base()
            elif found:
                self.bases[top] = found[min(self.index, len(found) - 1)]
            else:
                self.bases[top] = self.survey.at(self.survey.site_for_new(top, self.beside), top)
        return self.bases[top]

    def locate(self, path: str) -> tuple[Base, str]:
        top, __, relative = paths.target(path).partition("/")
        return self.base(top), relative

    def has_package(self, top: str) -> bool:
        is_new = top != paths.MODEL and top in self.bases
        return bool(self.survey.named(top)) or (is_new and bool(self.files(top)))

    def version(self, top: str) -> str | None:
        return self.versions[top][1] if top in self.versions else self.base(top).base_version

    def original(self, path: str) -> Staged | None:
        base, relative = self.locate(path)
        entry = base.original(relative)
        return Staged(entry["sha"], entry["mode"]) if entry else None

    def get(self, path: str) -> Staged | None:
        return self.staged[path] if path in self.staged else self.original(path)

    def exists(self, path: str) -> bool:
        return self.get(path) is not None

    def is_link(self, path: str) -> bool:
        """Whether the vendor put a link there. Steps may neither read nor change one."""
        base, relative = self.locate(path)
        return base.is_link(relative)

    def mode(self, path: str) -> int | None:
        found = self.get(path)
        return found.mode if found else None

    def files(self, folder: str) -> list[str]:
        """The target path of every file at or below `folder`."""
        base, __ = self.locate(folder)
        known = {f"{base.top}/{relative}".rstrip("/") for relative in base.originals()} | set(self.staged)
        return sorted(path for path in known if paths.is_within(path, folder) and self.staged.get(path, True))

    def is_folder(self, path: str) -> bool:
        base, relative = self.locate(path)
        possible = path in self._staged_folders or relative in base.record["folders"]
        return (possible or os.path.isdir(base.absolute(relative))) and any(file != path for file in self.files(path))

    def source(self, path: str) -> str:
        """A real file, to be read only, with the content that `path` has here."""
        base, relative = self.locate(path)
        found = self.get(path)
        if found is None:
            raise FleetError(
                f"{paths.shown(path)} does not exist (looked in {base.path}). Check the path and the version."
            )
        live = base.live(relative)
        return base.absolute(relative) if live and live["sha"] == found.sha else self.blobs.path(found.sha)

    def read(self, path: str) -> bytes | None:
        found = self.get(path)
        if found is None:
            return None
        if self.blobs.find(found.sha):
            return self.blobs.read(found.sha)
        with open(self.source(path), "rb") as stream:
            return stream.read()

    def write(self, path: str, data: bytes, mode: int | None = None) -> None:
        self.put(path, self.blobs.add_bytes(data), mode)

    def put(self, path: str, sha: str, mode: int | None = None) -> None:
        """Give `path` content that is in the blobs already. Without `mode`, an existing file keeps its own."""
        before = self.get(path)
        if before is None:
            self._make_room(path)
        self._set(path, Staged(sha, mode if mode is not None else before.mode if before else NEW_FILE_MODE))

    def delete(self, path: str) -> None:
        self._set(path, None)

    def keep_memo(self, key: str, shas: Iterable[str]) -> None:
        self.kept.update((MEMO + key, *shas))

    def _set(self, path: str, value: Staged | None) -> None:
        self.on_touch(path, self.get(path) != value)
        self.staged[path] = value

    def _make_room(self, path: str) -> None:
        if self.is_folder(path):
            raise FleetError(f"{paths.shown(path)} is a folder. Name a file in it, or end a copy's dest with a slash.")
        folder = os.path.dirname(path)
        while folder:
            if self.exists(folder):
                raise FleetError(f"{path} cannot be made, because {folder} is a file.")
            self._staged_folders.add(folder)
            folder = os.path.dirname(folder)
