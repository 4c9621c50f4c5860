"""With privileges: the script sees the whole node through overlayfs, and its writes go to memory.

It has its own mounts, processes and network, all of which end with it. Call this only in a process of its own.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from typing import Iterator

from .._base import durable, paths
from .._base.errors import FleetError
from .._kernels import resources
from .._patch import markers
from .._store import bytecode, entries
from . import harvest, linux, places
from .harvest import Harvest, Signature, signature
from .job import LARGE, Job, Outcome, Process

PRIVATE = "/" + paths.RESERVED_PREFIX  # the same in every run, since compilers write paths into binaries
_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_DETACH, _DROP_CAPABILITY = 2, 24
# CAP_SYS_MODULE, CAP_SYS_RAWIO, CAP_SYS_ADMIN, CAP_SYS_BOOT and CAP_SYS_TIME act on the live system from anywhere.
_DROPPED = (16, 17, 21, 22, 25)
_DEVICES = ("/dev", "/dev/pts")  # a build may end with a test on the GPU


class Unavailable(Exception):
    """This process may not mount, or the packages lie on a file system that overlayfs does not take."""


def _mount(kind: str, target: str, options: str = "") -> None:
    linux.call("mount", kind, target, kind, 0, options)


def _bind(source: str, target: str, flags: int = 0) -> None:
    linux.call("mount", source, target, None, _BIND | flags, None)


def _seal(target: str) -> None:
    linux.call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY, None)


def _mount_points() -> list[str]:
    """Parents first. A folder of the automounter is left out: looking at it could mount it."""
    with open("/proc/self/mountinfo", "rb") as stream:
        rows = [line.split() for line in stream if b" - autofs " not in line]
    found = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row[4]) for row in rows)
    return sorted({"/", *map(os.fsdecode, found)})


class _World:
    def __init__(self, job: Job, memory: str) -> None:
        self.job = job
        self.memory = memory
        self.root = os.path.join(memory, "root")
        self.source = job.at or PRIVATE + "/source"
        self.places = places.Places(job)
        self._uppers: dict[str, str] = {}  # by mount point
        self._given: dict[str, Signature | None] = {}

    def mount(self, points: list[str]) -> None:
        os.mkdir(self.root)
        needed = [*self.places.sites, *(root for top in self.job.tops for root in places.roots_of(self.job, top))]
        holding = {max((point for point in points if paths.is_within(path, point)), key=len) for path in needed}
        namespaces = os.stat("/proc/self/ns/mnt").st_dev
        self._cover("/")
        for point in points[1:]:
            seen = self.root + point
            if paths.is_within(point, "/proc") or not (os.path.exists(point) and os.path.exists(seen)):
                continue  # the script gets its own, or another mount hides it
            if not paths.is_within(point, "/sys") and point not in _DEVICES:
                try:
                    self._cover(point)
                    continue
                except OSError:  # a single file, or a file system such as FAT
                    if point in holding:
                        raise
            # Through a socket a script could reach a live service, and a namespace's file cannot always be bound.
            if not stat.S_ISSOCK(os.stat(point).st_mode) and os.stat(point).st_dev != namespaces:
                _bind(point, seen)
                _seal(seen)

    def _cover(self, point: str) -> None:
        layer = os.path.join(self.memory, str(len(os.listdir(self.memory))))
        for name in ("upper", "work"):
            os.makedirs(os.path.join(layer, name))
        os.symlink(point, layer + "/lower")  # its own name may have a comma or a colon
        os.chmod(layer + "/upper", stat.S_IMODE(os.stat(point).st_mode))
        os.chdir(layer)
        _mount("overlay", self.root + point, "lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on")
        self._uppers[point] = layer + "/upper"

    def show(self) -> None:
        """Put the tree in place of the live packages."""
        job, tree = self.job, self.job.tree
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
        self._show_source()
        self._given.update((path, signature(self.root + path)) for path in self._touched())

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
        seen = self.root + path
        durable.remove(seen)
        os.makedirs(os.path.dirname(seen), exist_ok=True)
        shutil.copyfile(content, seen)
        os.chmod(seen, mode)
        os.utime(seen, (1, 1))

    def _remove(self, root: str, relative: str) -> None:
        """With the folders that it leaves empty, which would still be importable."""
        seen = self.root + entries.join(root, relative)
        if os.path.isfile(seen) or os.path.islink(seen):
            os.unlink(seen)
            for folder in (self.root + entries.join(root, parent) for parent in entries.parents(relative)):
                if set(os.listdir(folder)) <= {bytecode.CACHE, markers.NAME}:
                    shutil.rmtree(folder)

    def _show_source(self) -> None:
        """What the node has at `at` is hidden, but for the model and Python, which may lie there too."""
        job, private = self.job, os.path.join(self.memory, "private")
        job.lay_out(private, private + "/source")
        os.makedirs(self.root + PRIVATE, exist_ok=True)
        _bind(private, self.root + PRIVATE)
        if not job.at:
            return
        needed = [job.model, os.path.realpath(os.path.dirname(os.path.dirname(job.python))), *self.places.sites]
        kept = sorted({path for path in needed if path and path != job.at and paths.is_within(path, job.at)})
        for path in kept:
            os.makedirs(private + "/source" + path[len(job.at) :], exist_ok=True)
            _bind(self.root + path, private + "/source" + path[len(job.at) :], _RECURSIVE)
        os.makedirs(self.root + job.at, exist_ok=True)
        _bind(private + "/source", self.root + job.at, _RECURSIVE)

    def _touched(self) -> Iterator[str]:
        """Every path that an upper layer has, but for the folders that lead to another."""
        for point, upper in self._uppers.items():
            for folder, folders, files in os.walk(upper):
                links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
                seen = point.rstrip("/") + folder[len(upper) :]
                yield from (f"{seen}/{name}" for name in files + links)
                if seen and folder != upper and not (folders or files):
                    yield seen

    def _before(self, path: str) -> Signature | None:
        return self._given[path] if path in self._given else signature(path)

    def enter(self, folder: str) -> None:
        _mount("proc", self.root + "/proc")
        _bind(self.root + "/proc/sys", self.root + "/proc/sys")
        _seal(self.root + "/proc/sys")
        os.chroot(self.root)
        os.chdir(folder)
        for capability in _DROPPED:
            linux.call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0)

    def read(self, outcome: Outcome) -> None:
        job, survey = self.job, self.job.tree.survey
        changed = {path for path in (*self._touched(), *self._given) if self._is_changed(path)}
        roots: dict[str, set[str]] = {}
        for path in sorted(changed):
            top, root = self.places.of(path) or ("", "")
            unmanaged = top and not survey.every_root and root in (each.path for each in survey.installs.find(top)[1:])
            if top and not unmanaged:
                roots.setdefault(top, set()).add(root)
            else:
                outcome.elsewhere.append(path)
        outcome.further = {top for top in set(roots) - job.tops if len(survey.named(top)) > 1}
        reaper = Harvest(job, self.root, self._before)
        for top, found in roots.items() if not outcome.further else ():
            known = places.roots_of(job, top)
            for root in [*filter(found.__contains__, known), *sorted(found.difference(known))]:
                outcome.written.update(reaper.take(top, root, harvest.files_of(job.tree, top) if root in known else []))

    def _is_changed(self, path: str) -> bool:
        now, before = signature(self.root + path), self._before(path)
        # A folder that is still one: its files speak for themselves. One that was made anew may have lost some.
        if now and before and stat.S_ISDIR(now[0]) and stat.S_ISDIR(before[0]):
            return now != before and bool(self.places.of(path)) and not places.is_bytecode(path)
        return now != before and not places.is_bytecode(path)


def run(job: Job) -> Outcome:
    if job.at and any(paths.is_within(os.path.realpath(path), job.at) for path in ("/bin/sh", "/etc", "/tmp")):
        raise FleetError(f"`at` is {job.at}, which would hide the node's own files. Name the checkout's folder.")
    memory = os.path.join(job.work, "memory")
    os.mkdir(memory)
    try:
        linux.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC | _NEW_UTS)
        linux.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
        points = _mount_points()
        _mount("tmpfs", memory, f"size={max(resources.available_mib() // 2, 256)}m,mode=755")
    except OSError as error:
        raise Unavailable(error.strerror) from error
    try:
        world = _World(job, memory)
        try:
            world.mount(points)
        except OSError as error:
            raise Unavailable(error.strerror) from error
        return _run_in(world)
    finally:
        os.chdir("/")
        linux.call("umount2", memory, _DETACH)


def _run_in(world: _World) -> Outcome:
    job = world.job
    world.show()
    argv, folder = job.command(world.source)
    process, env = Process(job), job.environment(PRIVATE)
    ours = os.open("/proc/self/ns/pid", os.O_RDONLY)
    linux.call("unshare", _NEW_PIDS)
    # The first process of a namespace ignores most signals, so it is a shell that only waits.
    with process.running(["/bin/sh", "-c", '"$@"; exit', "sh", *argv], env, lambda: world.enter(folder)) as pid:
        status = os.waitpid(pid, 0)[1]
    linux.call("setns", ours, _NEW_PIDS)  # the script's namespace has ended, and can take no further child
    outcome = Outcome(process.finished(status))
    if outcome.finished.ok:
        world.read(outcome)
    return outcome
