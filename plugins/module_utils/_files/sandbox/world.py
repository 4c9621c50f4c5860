"""The node as a script sees it, with the tree in place of the live packages, and what the script has made of it."""

from __future__ import annotations

import os
import shutil
import stat
from abc import ABC, abstractmethod
from typing import Callable, Collection, Iterator, Tuple

from ..._base import digests, durable, paths
from ..._base.errors import FleetError
from ..._store import bytecode, entries
from .. import carried, markers
from ..tree import Staged, Tree, portable_mode
from .job import LARGE, Job, Outcome

MAX_BYTES = 2 << 30
_MAX_LINKS = 40
Signature = Tuple[int, ...]


def signature(path: str) -> Signature | None:
    """Differs after any write. A file that the script gets is dated 1970, so a coarse clock hides none."""
    found = entries.about(path)
    return (found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if found else None


def files_of(tree: Tree, top: str) -> list[str]:
    """What a script may rely on. A model's hidden folders belong to the tool that downloaded it."""
    return [path for path in tree.files(top) if not (top == paths.MODEL and "/." in os.path.dirname(path))]


def is_vendors(tree: Tree, path: str) -> bool:
    """Whether the live file stands for `path` as it is."""
    base, relative = tree.locate(path)
    return path not in tree.staged and relative not in base.record["files"]


def source(tree: Tree, path: str) -> str:
    """A file with the content of `path`. A vendor's file is not hashed for this, and may be a link."""
    base, relative = tree.locate(path)
    return base.absolute(relative) if is_vendors(tree, path) else tree.source(path)


def fingerprint(tree: Tree, top: str) -> str:
    def content(path: str) -> str | int | None:
        file = source(tree, path)
        if not os.path.isfile(file):
            return None
        if os.path.getsize(file) > LARGE and path not in tree.staged:
            return os.path.getsize(file)
        found = None if tree.is_link(path) else tree.get(path)
        return found.sha if found else digests.of_file(file)

    return digests.of_value({path: content(path) for path in files_of(tree, top)})


class Harvest:
    """`seen` says where one of the script's paths is to be found, and `before` which signature it had."""

    def __init__(self, job: Job, seen: Callable[[str], str], before: Callable[[str], Signature | None]) -> None:
        self.job, self.seen, self.before = job, seen, before
        self._room = MAX_BYTES

    def take(self, top: str, folder: str, had: list[str]) -> dict[str, Staged | None]:
        """What was written in `folder`, and None for each target path in `had` that is gone."""
        written: dict[str, Staged | None] = {}
        present = set()
        for relative in self._listing(folder):
            path, file = entries.join(top, relative), entries.join(folder, relative)
            if signature(self.seen(file)) == self.before(file):
                present.add(path)
            else:
                written.update(self._files(path, file, 0))
        return {**dict.fromkeys(path for path in had if path not in present), **written}

    def take_payload(self, kept: Collection[str]) -> Iterator[tuple[str, Staged]]:
        """The script's own folder as it has left it, but for the node's folders in it, which are `kept`."""

        def below(name: str, path: str, above: tuple[str, ...]) -> Iterator[tuple[str, Staged]]:
            real = self._resolve(path)
            if real in kept or any(paths.is_within(folder, real) for folder in above if real):
                return
            if real and os.path.isdir(self.seen(real)):
                for child in self._children(real):
                    yield from below(os.path.join(name, child), os.path.join(real, child), (*above, real))
            elif real and os.path.isfile(self.seen(real)):
                yield name, Staged(self._keep(path, self.seen(real)), portable_mode(os.stat(self.seen(real)).st_mode))

        return below("", self.job.source, ())

    def _children(self, folder: str) -> list[str]:
        names = os.listdir(self.seen(folder))
        return [name for name in names if name != bytecode.CACHE and not name.startswith(paths.RESERVED_PREFIX)]

    def _listing(self, folder: str) -> Iterator[str]:
        found = signature(self.seen(folder))
        if found and stat.S_ISDIR(found[0]):
            for name in self._children(folder):
                yield from (entries.join(name, relative) for relative in self._listing(os.path.join(folder, name)))
        elif found:
            yield ""

    def _files(self, path: str, file: str, depth: int) -> Iterator[tuple[str, Staged]]:
        """A link counts as a copy of what it leads to, which may be gone once the script has ended."""
        real = self._resolve(file)
        if self._is_payloads_link(file) and (not real or paths.is_within(file, real)):
            return  # it came along with a folder, and leads nowhere or in a circle
        mode = os.lstat(self.seen(real)).st_mode if real and depth < _MAX_LINKS else 0
        if stat.S_ISDIR(mode):
            for relative in self._listing(real):
                yield from self._files(f"{path}/{relative}", os.path.join(real, relative), depth + 1)
        elif stat.S_ISREG(mode):
            yield path, self._stage(path, self.seen(real), stat.S_IMODE(mode))
        else:
            what = "a special file" if mode else "a link that leads to no file"
            raise FleetError(f"the script made {paths.shown(path)} {what}. Have it write a real one.")

    def _is_payloads_link(self, file: str) -> bool:
        step, seen = self.job.step, self.seen(file)
        return os.path.islink(seen) and os.readlink(seen) in step["links"].values()

    def _keep(self, path: str, file: str) -> str:
        self._room -= os.path.getsize(file)
        if self._room < 0:
            raise FleetError(
                f"with {paths.shown(path)}, the script's result is over the limit of {MAX_BYTES >> 30} GiB. "
                "It should neither rewrite weights, nor link to them or to a large package."
            )
        sha = digests.of_file(file)
        self.job.keep(file, sha)
        return sha

    def _stage(self, path: str, file: str, mode: int) -> Staged:
        before, sha = self.job.tree.get(path), self._keep(path, file)
        # A script that writes a temporary file and renames it does not mean to make the target private.
        keeps_mode = before and bool(mode & 0o100) == bool(before.mode & 0o100)
        return Staged(sha, before.mode if before and keeps_mode else portable_mode(mode))

    def _resolve(self, file: str) -> str:
        """realpath as the script would see it, or "" if there is nothing."""
        real, parts, links = "/", file.split("/"), 0
        while parts and links < _MAX_LINKS:
            step = os.path.normpath(os.path.join(real, parts.pop(0)))
            if os.path.islink(self.seen(step)):
                target, links = os.readlink(self.seen(step)), links + 1
                real, parts = "/" if target.startswith("/") else real, target.split("/") + parts
            else:
                real = step
        return real if not parts and os.path.lexists(self.seen(real)) else ""


def roots_of(job: Job, top: str) -> list[str]:
    """Every folder in which a script may meet a package. The one that it imports comes last."""
    found = [base.path for base in job.tree.survey.named(top)]
    return list(dict.fromkeys([*found, job.tree.base(top).path]))[::-1]


def is_bytecode(path: str) -> bool:
    return bytecode.CACHE in path.split("/")


class Places:
    def __init__(self, job: Job) -> None:
        self.sites = [site for site in job.tree.survey.sites if os.path.isdir(site)]
        self._roots: dict[str, str] = {}
        for site in filter(lambda site: os.access(site, os.R_OK), self.sites):
            with os.scandir(site) as children:
                self._roots.update((os.path.realpath(each), each.name) for each in children if each.is_symlink())
        self._roots.update((root, top) for top in job.tops for root in roots_of(job, top))

    def of(self, path: str) -> tuple[str, str] | None:
        """The top-level name, and the root that holds `path`."""
        while path != "/":
            if path in self._roots:
                return self._roots[path], path
            folder, name = os.path.split(path)
            if folder in self.sites and path not in self.sites and not name.startswith(paths.RESERVED_PREFIX):
                return name, path
            path = folder
        return None


class World(ABC):
    """Every path that a method takes is one as the script names it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.places = Places(job)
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
            for root in roots_of(job, top):
                self._show_package(top, root)
        self._given.update((path, signature(self.seen(path))) for path in self._touched())

    def _show_package(self, top: str, root: str) -> None:
        tree, wanted = self.job.tree, set(files_of(self.job.tree, top))
        other = next((base for base in tree.survey.named(top) if base.path == root), tree.base(top))
        present = {entries.join(top, name) for name in (*other.originals(), *other.record["files"])}
        if top != paths.MODEL:
            gone = present - wanted
        else:
            gone = {path for path in present if tree.staged.get(path, True) is None}
        for path in gone:
            self._remove(root, path.partition("/")[2])
        for path in wanted:
            relative, file = path.partition("/")[2], source(tree, path)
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
            known = roots_of(job, top)
            for root in [*filter(found.__contains__, known), *sorted(found.difference(known))]:
                outcome.written.update(reaper.take(top, root, files_of(job.tree, top) if root in known else []))
        nodes = {path[len(job.source) + 1 :].split("/")[0] for path in self.kept}
        names = carried.given_names(job.step).union(set(os.listdir(self.seen(job.source))) - nodes)
        if carried.is_named(job.step, names, outcome.written, job.tree):
            outcome.carried = dict(reaper.take_payload(self.kept))

    def _is_changed(self, path: str) -> bool:
        now, before = signature(self.seen(path)), self._before(path)
        # A folder that is still one: its files speak for themselves. One that was made anew may have lost some.
        if now and before and stat.S_ISDIR(now[0]) and stat.S_ISDIR(before[0]):
            return now != before and bool(self.places.of(path)) and not is_bytecode(path)
        return now != before and not is_bytecode(path)
