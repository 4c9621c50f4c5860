"""The node as a script sees it: with the tree in place of the live packages, and with writes that go elsewhere."""

from __future__ import annotations

import os
import shutil
import stat
from abc import ABC, abstractmethod
from typing import Iterator

from ..._base import durable, paths
from ..._store import bytecode, entries
from .. import carried, markers
from . import harvest, places
from .harvest import Harvest, Signature, signature
from .job import LARGE, Job, Outcome


class World(ABC):
    """Every path that a method takes is one as the script names it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.places = places.Places(job)
        needed = [job.model, os.path.realpath(os.path.dirname(os.path.dirname(job.python))), *self.places.sites]
        # What the node has at `at` is hidden, but for the model and Python, which may lie there too.
        self.kept = sorted({path for path in needed if job.at and path != job.at and paths.is_within(path, job.at)})
        self._given: dict[str, Signature | None] = {}

    @abstractmethod
    def seen(self, path: str) -> str:
        """Where we can read it."""

    @abstractmethod
    def own(self, path: str, whole: bool = False) -> str:
        """Where we can change it, and with `whole` all that is below it."""

    @abstractmethod
    def _show_source(self) -> None:
        """Lay out the script's own files."""

    @abstractmethod
    def _touched(self) -> Iterator[str]:
        """Every path that may differ from the node's, but for the script's own files and folders that have others."""

    def show(self) -> None:
        job, tree = self.job, self.job.tree
        self._show_source()
        for base in (base for base in tree.survey.held() if base.top not in job.tops):
            originals = {relative: base.original(relative) for relative in base.record["files"]}
            for relative, original in sorted(originals.items(), key=lambda each: each[1] is not None):
                if original is None:
                    self._remove(base.path, relative)
                elif original["sha"] != entries.sha(base.live(relative)):
                    self._give(base.absolute(relative), tree.blobs.path(original["sha"]), original["mode"])
        for top in job.tops:
            for root in places.roots_of(job, top):
                self._show_package(top, root)
        self._given.update((path, signature(self.seen(path))) for path in self._touched())

    def _show_package(self, top: str, root: str) -> None:
        tree, wanted = self.job.tree, set(harvest.files_of(self.job.tree, top))
        other = next((base for base in tree.survey.named(top) if base.path == root), tree.base(top))
        present = {entries.join(top, name) for name in (*other.originals(), *other.record["files"])}
        if top != paths.MODEL:
            gone = present - wanted
        else:
            gone = {path for path in present if tree.staged.get(path, True) is None}
        for path in gone:
            self._remove(root, path.partition("/")[2])
        for path in wanted:
            relative, file = path.partition("/")[2], harvest.source(tree, path)
            target = entries.join(root, relative)
            # In a hub's cache every file is a link, and a write through it would not be the model's.
            is_hubs = top == paths.MODEL and os.path.islink(target) and os.path.isfile(target)
            if file == target and path not in tree.staged and not (is_hubs and os.path.getsize(file) <= LARGE):
                continue
            if os.path.isfile(file) and not tree.is_link(path) and not other.is_link(relative):
                found, live = tree.get(path), other.live(relative)
                if found and (is_hubs or not live or found != (live["sha"], live["mode"])):
                    self._give(target, file, found.mode)

    def _give(self, path: str, content: str, mode: int) -> None:
        seen = self.own(path)
        durable.remove(seen)
        os.makedirs(os.path.dirname(seen), exist_ok=True)
        shutil.copyfile(content, seen)
        os.chmod(seen, mode)
        os.utime(seen, (1, 1))

    def _remove(self, root: str, relative: str) -> None:
        """With the folders that it leaves empty, which would still be importable."""
        path = entries.join(root, relative)
        if os.path.isfile(self.seen(path)) or os.path.islink(self.seen(path)):
            os.unlink(self.own(path))
            for folder in (entries.join(root, parent) for parent in entries.parents(relative)):
                if set(os.listdir(self.seen(folder))) <= {bytecode.CACHE, markers.NAME}:
                    shutil.rmtree(self.own(folder, whole=True))

    def _before(self, path: str) -> Signature | None:
        return self._given[path] if path in self._given else signature(path)

    def read(self, outcome: Outcome) -> None:
        job, survey = self.job, self.job.tree.survey
        changed = {path for path in (*self._touched(), *self._given) if self._is_changed(path)}
        roots: dict[str, set[str]] = {}
        for path in sorted(changed):
            top, root = self.places.of(path) or ("", "")
            unmanaged = top and not survey.every_root and root in (each.path for each in survey.installs.find(top)[1:])
            if top and not unmanaged:
                roots.setdefault(top, set()).add(root)
            elif not (top or os.path.isdir(self.seen(path))):
                outcome.elsewhere.append(path)
        outcome.further = {top for top in set(roots) - job.tops if len(survey.named(top)) > 1}
        reaper = Harvest(job, self.seen, self._before)
        for top, found in roots.items() if not outcome.further else ():
            known = places.roots_of(job, top)
            for root in [*filter(found.__contains__, known), *sorted(found.difference(known))]:
                outcome.written.update(reaper.take(top, root, harvest.files_of(job.tree, top) if root in known else []))
        nodes = {path[len(job.source) + 1 :].split("/")[0] for path in self.kept}
        names = carried.given_names(job.step).union(set(os.listdir(self.seen(job.source))) - nodes)
        if carried.is_named(job.step, names, outcome.written, job.tree):
            outcome.carried = dict(reaper.take_payload(self.kept))

    def _is_changed(self, path: str) -> bool:
        now, before = signature(self.seen(path)), self._before(path)
        # A folder that is still one: its files speak for themselves. One that was made anew may have lost some.
        if now and before and stat.S_ISDIR(now[0]) and stat.S_ISDIR(before[0]):
            return now != before and bool(self.places.of(path)) and not places.is_bytecode(path)
        return now != before and not places.is_bytecode(path)
