"""The way from the live roots to a release's: which operations a commit needs, and the state that it leaves."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from contextlib import suppress
from typing import Iterable, Mapping

from .._base import digests, durable, paths
from .._base.errors import refuse
from .._probe import distributions
from .._runtime import environments
from .._store import bytecode, entries, releases, transaction
from .._store.blobs import Blobs
from .._store.records import Access, Entry, RootRecord
from .._store.transaction import FileOperation, FolderOperation, Operation
from . import markers, views
from .base import Base, Drift
from .mirror import NoRoom
from .survey import SERVICE, Survey


def base_changes(survey: Survey, wanted: Mapping[str, RootRecord]) -> list[str]:
    """How the vendor's files differ from those that a release was computed from. The model is judged apart."""
    problems = []
    for path, record in wanted.items():
        if record["top"] == paths.MODEL:
            continue
        base = survey.base(path, record)
        if base.base_version != record["base_version"]:
            problems.append(f"{path} was version {record['base_version']} and is {base.base_version}.")
            continue
        for relative, managed in record["files"].items():
            if entries.sha(base.original(relative)) != entries.sha(managed["original"]):
                problems.append(f"{base.absolute(relative)} has another original than it had.")
    return problems


class Changes:
    def __init__(self, survey: Survey, wanted: Mapping[str, RootRecord], blobs: Blobs) -> None:
        self.survey = survey
        self.blobs = blobs
        self.views = views.among(wanted)
        self.old_views = views.committed(survey.state) if survey.owner == SERVICE else {}
        wanted = {path: record for path, record in wanted.items() if path not in self.views}
        refuse(
            "An environment of vllm_runtime is never changed in place. Deploy the packs with vllm_runtime set:",
            (path for path in wanted if paths.is_within(path, survey.store.path(environments.FOLDER))),
        )
        bases = {base.path: base for base in survey.held()}
        bases.update((path, survey.base(path, record)) for path, record in wanted.items())
        refuse("Nothing was changed:", filter(None, map(survey.objection, bases)))
        self._roots = [_RootChange(base, wanted.get(path), survey, blobs) for path, base in sorted(bases.items())]
        self.files = [operation for root in self._roots for operation in root.files]
        self.drift: list[Drift] = [drift for base in bases.values() for drift in base.drift()]
        changing = {operation["path"] for operation in self.files}
        self.edited = [drift.path for drift in self.drift if drift.kind == "edited" and drift.path in changing]
        self._view_drift = survey.drift_in_views()
        self._edited_in_views = [drift.path for drift in self._view_drift if drift.kind == "edited"]
        self.drift += self._view_drift
        self.edited += self._edited_in_views
        self.roots = {path: record for path, record in survey.state["roots"].items() if path not in bases}
        self.roots.update((root.base.path, root.record) for root in self._roots if root.record)

    @property
    def is_needed(self) -> bool:
        """Whether anything differs, if only a marker or a record."""
        in_place = self.roots != self.survey.state["roots"] or any(root.operations for root in self._roots)
        return in_place or self.views != self.old_views or bool(self._view_drift)

    def fingerprint(self) -> str:
        """Changes whenever a file that matters to this commit does."""
        edits = [[path, entries.observe(path)] for path in self._edited_in_views]
        return digests.of_value([*([operation["path"], operation["before"]] for operation in self.files), *edits])

    def folders_written(self) -> set[str]:
        """The folders that exist now, and in which the commit would make, replace or delete something."""
        operations = [operation for root in self._roots for operation in root.operations]
        parents = {os.path.dirname(operation["path"]) for operation in operations}
        return set(filter(os.path.isdir, parents.union(root.near for root in self._roots if root.operations)))

    def refuse_edits(self, overwrite: bool) -> None:
        """Refuse to replace what someone else has put into a root."""
        refuse(
            "These folders or special files are in the way, so nothing was changed. Move them away:",
            (path for root in self._roots for path in root.obstacles()),
        )
        if not overwrite:
            refuse(
                "These managed files were edited by hand, so nothing was changed. Move the edit into a pack, or set "
                "vllm_overwrite_edits (`overwrite_edits` of the patch module), which keeps a copy of each:",
                self.edited,
            )

    def store_contents(self, also: Iterable[str] = (), with_views: bool = True) -> None:
        """Make sure that the store holds every original, every result, and the views that no server runs from."""
        if not self.survey.store.exists:
            self.survey.store.save(self.survey.state)
        needed = releases.contents(self.roots) | releases.contents(self.views)
        touched = [(root.base, relative) for root in self._roots for relative in root.after]
        touched += [(self.survey.base(path, each), name) for path, each in self.views.items() for name in each["files"]]
        for base, relative in touched:
            live = base.live(relative)
            if live and live["sha"] in needed:
                self.blobs.add_file(base.absolute(relative), live["sha"])
        self.blobs.keep(needed.union(also))
        if with_views:
            with suppress(NoRoom):  # a deploy has been refused for it, and a rollback must go on
                views.detach(self.survey.store, self.blobs)
            # The model's view only gains and loses links then, as the folder itself has gained and lost files.
            in_use = (each for each in self.old_views.values() if each["top"] != paths.MODEL or self._view_drift)
            self._build_views(leaving=set(filter(os.path.isdir, map(views.folder_of, in_use))))

    def commit(self) -> list[str]:
        """Swap the files in, and save the survey's state with them. Returns the copies of hand-edited files."""
        self.store_contents(with_views=False)
        kept = self._keep_edits()
        self._build_views(leaving=set())
        if self.survey.owner == SERVICE:
            views.note_committed(self.survey.state, self.views)
        self.survey.state["roots"] = self.roots
        operations = [operation for root in self._roots for operation in root.operations]
        transaction.commit(self.survey.store, self.blobs, operations, self.survey.state)
        return kept

    def _build_views(self, leaving: set[str]) -> None:
        wanted = ((path, record) for path, record in self.views.items() if views.folder_of(record) not in leaving)
        sources = ((self.survey.base(path, record), record) for path, record in wanted)
        views.build(self.survey.store, self.survey.state, sources, self.blobs)

    def _keep_edits(self) -> list[str]:
        if not self.edited:
            return []
        durable.make_folder(self.survey.store.path("edited"), 0o700)
        stamp = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
        folder = tempfile.mkdtemp(prefix=stamp, dir=self.survey.store.path("edited"))
        copies = [folder + path for path in self.edited]
        for path, copy in zip(self.edited, copies):
            durable.make_folder(os.path.dirname(copy))
            shutil.copy2(path, copy)
            durable.sync(copy)
            durable.sync(os.path.dirname(copy))
        durable.sync(os.path.dirname(folder))
        return copies


class _RootChange:
    def __init__(self, base: Base, wanted: RootRecord | None, survey: Survey, blobs: Blobs) -> None:
        self.base = base
        self.after: dict[str, Entry | None] = {relative: base.original(relative) for relative in base.record["files"]}
        self.after.update((relative, file["current"]) for relative, file in (wanted["files"] if wanted else {}).items())
        self.folders = base.folders()
        removed, made = self._folders_to_remove(), self._folders_to_make()
        stays = os.path.isdir(base.path) and "" not in removed
        self.near = base.path if stays else os.path.dirname(base.path)
        self.files = [
            self._operation(base.absolute(relative), base.live(relative), entry)
            for relative, entry in sorted(self.after.items())
            if base.live(relative) != entry
        ]
        will_exist = stays or any(self.after.values())
        marked = wanted and will_exist and not base.top.endswith(distributions.SUFFIXES)
        marker = self._marker(markers.content(survey.store, survey.state, survey.owner) if marked else None, blobs)
        files = marker + self.files
        self.operations: list[Operation] = [
            *(operation for operation in files if operation["after"] is None),
            *map(self._remove, removed),
            *map(self._make, made),
            *(operation for operation in files if operation["after"]),
        ]
        self.record: RootRecord | None = {**wanted, "folders": self.folders} if wanted else None

    def obstacles(self) -> list[str]:
        cleared, found = set(), []
        for operation in self.operations:
            if operation["kind"] == "rmdir" or (operation["kind"] == "file" and operation["before"]):
                cleared.add(operation["path"])
            elif operation["path"] not in cleared and os.path.lexists(operation["path"]):
                found.append(operation["path"])
        return found

    def _operation(self, path: str, before: Entry | None, after: Entry | None) -> FileOperation:
        return {"kind": "file", "path": path, "before": before, "after": after, "near": self.near}

    def _marker(self, content: bytes | None, blobs: Blobs) -> list[FileOperation]:
        """Both places are looked at, since a root may turn from a folder into a file, or back."""
        operations = []
        for is_file in (False, True):
            path = markers.location(self.base.path, is_file)
            before, after = entries.observe(path), None
            if content and is_file == bool(self.after.get("")):
                uid, gid = self.base.owner_for_new()
                after = Entry(sha=blobs.add_bytes(content), mode=0o644, uid=uid, gid=gid)
            if entries.sha(before) != entries.sha(after):
                operations.append(self._operation(path, before, after))
        return operations

    def _folders_to_make(self) -> list[str]:
        return sorted(folder for folder in self._needed() if not os.path.isdir(self.base.absolute(folder)))

    def _needed(self) -> set[str]:
        return {folder for relative, entry in self.after.items() if entry for folder in entries.parents(relative)}

    def _folders_to_remove(self) -> list[str]:
        """Those that end empty, if we made them or deleted the vendor's files in them. Deepest first."""
        gone = {relative for relative, entry in self.after.items() if entry is None}
        candidates = {folder for folder, access in self.folders.items() if access is None}
        candidates.update(
            folder for relative in gone if self.base.original(relative) for folder in entries.parents(relative)
        )
        removed: list[str] = []
        for folder in sorted(candidates - self._needed(), reverse=True):
            path = self.base.absolute(folder)
            if os.path.isdir(path):
                names = set(os.listdir(path)) - {bytecode.CACHE, markers.NAME}
                if all(self._goes(os.path.join(folder, name), gone, removed) for name in names):
                    removed.append(folder)
        return removed

    def _goes(self, relative: str, gone: set[str], removed: list[str]) -> bool:
        return relative in removed if os.path.isdir(self.base.absolute(relative)) else relative in gone

    def _remove(self, folder: str) -> FolderOperation:
        access = entries.access(self.base.absolute(folder))
        if self.folders.setdefault(folder, access) is None:
            del self.folders[folder]
        return {"kind": "rmdir", "path": self.base.absolute(folder), "access": access}

    def _make(self, folder: str) -> FolderOperation:
        uid, gid = self.base.owner_for_new()
        original = self.folders.setdefault(folder, None)
        if original:
            del self.folders[folder]
        access: Access = original or {"mode": 0o755, "uid": uid, "gid": gid}
        return {"kind": "mkdir", "path": self.base.absolute(folder), "access": access}
