"""With privileges: the script sees the whole node through overlayfs, and its writes go to memory.

It has its own mounts, processes and network, all of which end with it. Call this only in a process of its own.
"""

from __future__ import annotations

import os
import re
import stat
from typing import Iterator

from ..._base import paths
from ..._probe import machine
from . import linux, world
from .job import PRIVATE, Job, Outcome, Process
from .world import World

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


class _Overlaid(World):
    def __init__(self, job: Job, memory: str) -> None:
        super().__init__(job)
        self.memory = memory
        self.root = os.path.join(memory, "root")
        self._uppers: dict[str, str] = {}  # by mount point

    def seen(self, path: str) -> str:
        return self.root + path

    def own(self, path: str, whole: bool = False) -> str:
        return self.root + path

    def mount(self, points: list[str]) -> None:
        os.mkdir(self.root)
        needed = [*self.places.sites, *(root for top in self.job.tops for root in world.roots_of(self.job, top))]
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

    def _show_source(self) -> None:
        job, private = self.job, os.path.join(self.memory, "private")
        job.lay_out(private, private + "/source")
        os.makedirs(self.root + PRIVATE, exist_ok=True)
        _bind(private, self.root + PRIVATE)
        if not job.at:
            return
        for path in self.kept:
            os.makedirs(private + "/source" + path[len(job.at) :], exist_ok=True)
            _bind(self.root + path, private + "/source" + path[len(job.at) :], _RECURSIVE)
        os.makedirs(self.root + job.at, exist_ok=True)
        _bind(private + "/source", self.root + job.at, _RECURSIVE)

    def _touched(self) -> Iterator[str]:
        for point, upper in self._uppers.items():
            for folder, folders, files in os.walk(upper):
                links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
                seen = point.rstrip("/") + folder[len(upper) :]
                yield from (f"{seen}/{name}" for name in files + links)
                if seen and folder != upper and not (folders or files):
                    yield seen

    def enter(self, folder: str) -> None:
        _mount("proc", self.root + "/proc")
        _bind(self.root + "/proc/sys", self.root + "/proc/sys")
        _seal(self.root + "/proc/sys")
        os.chroot(self.root)
        os.chdir(folder)
        for capability in _DROPPED:
            linux.call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0)


def run(job: Job) -> Outcome:
    memory = os.path.join(job.work, "memory")
    os.mkdir(memory)
    try:
        linux.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC | _NEW_UTS)
        linux.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
        points = _mount_points()
        _mount("tmpfs", memory, f"size={max(machine.available_mib() // 2, 256)}m,mode=755")
    except OSError as error:
        raise Unavailable(error.strerror) from error
    try:
        world = _Overlaid(job, memory)
        try:
            world.mount(points)
        except OSError as error:
            raise Unavailable(error.strerror) from error
        return _run_in(world)
    finally:
        os.chdir("/")
        linux.call("umount2", memory, _DETACH)


def _run_in(world: _Overlaid) -> Outcome:
    job = world.job
    world.show()
    argv, folder = job.command()
    process, env = Process(job), job.environment()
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
