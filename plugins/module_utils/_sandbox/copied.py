"""Without privileges: the script finds private copies through the interpreter, and is kept from writing to the node."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
from dataclasses import replace

from .._base import paths
from .._base.errors import FleetError
from .._patch import elf
from .._probe import installs_metadata
from .._store import entries
from . import harvest, places, tracer
from .harvest import Harvest, Signature, signature
from .job import LARGE, Job, Outcome, Process
from .overlaid import PRIVATE

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
# A copy lies outside pip's virtual environment. The old version goes later, as in a wheel step.
_PIP_ON_A_COPY = re.compile(r"Can't uninstall '\S+'\. No files were found to uninstall\.")
_PRIVILEGES = (
    "Deploy as root on a host, or in a container that has CAP_SYS_ADMIN, where every script works. "
    "For an image, deploy there and use the export playbook."
)


class _Judge:
    def __init__(self, job: Job, private: str) -> None:
        self.job = job
        self.private = private
        self.places = places.Places(job)
        self.offence: tuple[str, str] | None = None  # what it did, and the path
        self.denied: set[str] = set()
        self.borrowed: dict[str, str | None] = {}  # entries of /tmp, each with a copy of what was there
        env = job.tree.survey.installs.env
        searched = (folder for name in ("PATH", "LD_LIBRARY_PATH") for folder in env.get(name, "").split(os.pathsep))
        nodes = (private, job.model, os.path.dirname(os.path.dirname(job.python)), *self.places.sites, *searched)
        self._nodes = [path for path in map(os.path.realpath, filter(None, nodes)) if path != job.at]
        self._nodes = [path for path in self._nodes if job.at and paths.is_within(path, job.at)]
        packages = (top for top in job.tops if top != paths.MODEL and not top.endswith(installs_metadata.SUFFIXES))
        self._replaced = tuple(base.path + "/" for top in packages for base in job.tree.survey.named(top))

    def __call__(self, act: str, path: str) -> int:
        if paths.is_within(path, self.private):
            return 0
        if self._is_payload(act, path):
            return self._end("looks for its files at", path)
        if act in (tracer.READ, tracer.LOOK, tracer.ENTER):
            is_stale = act == tracer.READ and path.startswith(self._replaced) and os.path.isfile(path)
            return self._end("reads the live install by the fixed path", path) if is_stale else 0
        if self._is_harmless(act, path):
            return 0
        if places.is_bytecode(path):
            return errno.EROFS
        if self.places.of(path):
            return self._end("writes to the node by the fixed path", path)
        if self._borrow(path):
            return 0
        self.denied.add(path)
        return errno.EROFS

    def _end(self, what: str, path: str) -> int:
        self.offence = what, path
        return tracer.END

    def _is_payload(self, act: str, path: str) -> bool:
        if not (self.job.at and paths.is_within(path, self.job.at)):
            return False
        on_the_way = act == tracer.LOOK and any(paths.is_within(each, path) for each in self._nodes)
        return not on_the_way and not any(paths.is_within(path, each) for each in self._nodes)

    @staticmethod
    def _is_harmless(act: str, path: str) -> bool:
        if act == tracer.WRITE:
            is_device = os.path.exists(path) and stat.S_ISCHR(os.stat(path).st_mode)
            return is_device or bool(re.match(r"/proc/\d", path))
        return act != tracer.LINK and os.path.lexists(path) == (act == tracer.MAKE)  # the call will fail by itself

    def _borrow(self, path: str) -> bool:
        """Scripts keep notes in /tmp under a fixed name, which a run by hand may have left there."""
        folder = next((each for each in map(os.path.realpath, _TEMPORARY) if path.startswith(each + "/")), None)
        if folder is None:
            return False
        entry = os.path.join(folder, path[len(folder) + 1 :].split("/")[0])
        if entry not in self.borrowed:
            if not os.path.lexists(entry):
                self.borrowed[entry] = None
            elif stat.S_ISREG(os.lstat(entry).st_mode) and os.lstat(entry).st_uid == os.geteuid():
                self.borrowed[entry] = shutil.copy2(entry, os.path.join(self.job.work, f"spare{len(self.borrowed)}"))
        return entry in self.borrowed

    def give_back(self) -> list[str]:
        """Returns what the script had left."""
        left = list(filter(os.path.lexists, self.borrowed))
        for entry in left:
            shutil.rmtree(entry) if os.path.isdir(entry) and not os.path.islink(entry) else os.unlink(entry)
        for entry, spare in self.borrowed.items():
            if spare:
                shutil.copy2(spare, entry)
        return left


class _Copies:
    def __init__(self, job: Job, private: str) -> None:
        self.job = job
        self.site, self.prefix = os.path.join(private, "site"), os.path.join(private, "pip")
        self.installed = os.path.join(self.prefix, "packages")
        self.model = os.path.join(private, "model", os.path.basename(job.model))
        self._given: dict[str, Signature | None] = {}

    def _folder(self, top: str) -> str:
        return self.model if top == paths.MODEL else os.path.join(self.site, top)

    def show(self) -> None:
        tree = self.job.tree
        for folder in (self.site, self.installed):
            os.makedirs(folder)
        # Wherever below its prefix this pip installs, it is one folder.
        minor = ".".join(tree.survey.installs.interpreter["version"].split(".")[:2])
        for name in ("local", "lib", "lib64", "python3", f"python{minor}"):
            os.symlink(".", os.path.join(self.prefix, name))
        for name in ("site-packages", "dist-packages"):
            os.symlink("packages", os.path.join(self.prefix, name))
        for top in self.job.tops:
            for path in harvest.files_of(tree, top):
                file, copy = harvest.source(tree, path), entries.join(self._folder(top), path.partition("/")[2])
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                if os.path.isfile(file) and (os.path.getsize(file) <= LARGE or path in tree.staged):
                    shutil.copyfile(file, copy)
                    mode = os.stat(file).st_mode if harvest.is_vendors(tree, path) else tree.mode(path) or 0
                    os.chmod(copy, stat.S_IMODE(mode) | 0o600)
                    os.utime(copy, (1, 1))
                else:
                    os.symlink(file, copy)
                self._given[copy] = signature(copy)

    def read(self, outcome: Outcome) -> None:
        job, reaper = self.job, Harvest(self.job, "", self._given.get)
        for top in sorted(job.tops.union(os.listdir(self.site)) - {"__pycache__"}):
            had = harvest.files_of(job.tree, top) if top in job.tops else []
            outcome.written.update(reaper.take(top, self._folder(top), had))
        for top in sorted(set(os.listdir(self.installed)) - {"__pycache__"}):
            outcome.written.update(reaper.take(top, os.path.join(self.installed, top), []))

    def refuse_own_paths(self, outcome: Outcome, private: str) -> None:
        """pip's notes and a binary's debug symbols may name the copy. Code that does would not find it later."""
        for path, staged in outcome.written.items():
            top, __, relative = path.partition("/")
            file = entries.join(self._folder(top), relative)
            if staged and os.path.isfile(file) and os.path.getsize(file) <= LARGE and not elf.describe(file):
                with open(file, "rb") as stream:
                    if os.fsencode(private) in stream.read():
                        raise FleetError(
                            f"the script wrote the path of its private copy into {paths.shown(path)}, and the server "
                            f"would not find that. {_PRIVILEGES}"
                        )


def _with_company(job: Job) -> set[str]:
    """A copy also of what an earlier release has changed, and of the metadata, by which a script checks a version."""
    tree = job.tree
    tops = job.tops.union(filter(tree.has_package, (base.top for base in tree.survey.held())))
    metadata = (tree.base(top).metadata for top in tops)
    return tops.union(filter(tree.has_package, (os.path.basename(folder) for folder in metadata if folder)))


def _reached_for(top: str, root: str) -> set[str]:
    """With metadata, also its packages. pip begins to uninstall `name` by making `~ame`."""
    site = os.path.dirname(root)
    tops = {name for name in os.listdir(site) if name[1:] == top[1:]} if top.startswith("~") else {top}
    listed = (path for name in tops for path in installs_metadata.record(os.path.join(site, name)))
    return tops.union(path.split("/")[0] for path in listed if not path.startswith(("/", "..", "__pycache__")))


def run(job: Job, why: str) -> Outcome:
    """`why` says what kept the script from getting namespaces."""
    private, job = os.path.join(job.work, "private"), replace(job, tops=_with_company(job))
    copies, judge = _Copies(job, private), _Judge(job, private)
    job.lay_out(private, private + "/source")
    copies.show()
    env = {**job.environment(private), "PIP_PREFIX": copies.prefix}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (copies.installed, copies.site, env.get("PYTHONPATH"))))
    if job.model and os.path.realpath(env["MODEL_DIR"]) == job.model:
        env["MODEL_DIR"] = copies.model
    argv, folder = job.command(private + "/source")
    lacking = f"Without the right to mount ({why}), a script"
    try:
        follower = tracer.Tracer(judge, with_looks=bool(job.at))
        process = Process(job)
        os.chdir(folder)
        with process.running(argv, env, follower.enter) as pid:
            status = follower.follow(pid)
    except tracer.Unavailable as error:
        raise FleetError(f"{lacking} must be traced, and cannot be: {error}. {_PRIVILEGES}") from error
    finally:
        os.chdir("/")
        left = judge.give_back()
    finished = process.finished(status)
    # The lines that a user accepts must be the same in every run.
    output = finished.output.replace(private + "/source", job.at or PRIVATE + "/source").replace(private, PRIVATE)
    output = _PIP_ON_A_COPY.sub("", output)
    outcome = Outcome(finished._replace(output=output), elsewhere=sorted({*left, *judge.denied}))
    if judge.offence:
        what, path = judge.offence
        place = judge.places.of(path)
        outcome.further = set(filter(job.tree.has_package, _reached_for(*place) if place else ())) - job.tops
        if outcome.further:  # it found a package that the copy lacked
            return outcome
        raise FleetError(
            f"the script {what} {path}, and was stopped before that. {lacking} must find packages through the "
            "interpreter (importlib.util.find_spec), the model by $MODEL_DIR, and its own files relative to itself. "
            f"Change it so, or: {_PRIVILEGES}"
        )
    if judge.denied:
        outcome.blocked = sorted(judge.denied)
        outcome.hint = f"\n{lacking} cannot write {', '.join(sorted(judge.denied)[:5])}. {_PRIVILEGES}"
    if finished.ok:
        copies.read(outcome)
        copies.refuse_own_paths(outcome, private)
    return outcome
