"""Reads vllm_runtime, and gives a node what that names."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from ...module_utils._base.errors import refuse
from ...module_utils._runtime import installing
from ...module_utils._runtime.installing import Install, Lack, Step
from ...module_utils._store import codec
from ...module_utils._store.parcels import Receipt
from .._inputs.fields import Fields
from . import downloads, lock
from .downloads import File, Target
from .transfer import Item, Line, Transfer


class Provided(NamedTuple):
    changed: bool
    place: dict[str, Any]  # the options that lead a module into the runtime. Check mode may leave none.


class Runtime:
    """The node's own install, and the interface of the others."""

    @property
    def for_node(self) -> dict[str, Any] | None:
        """As a request names it."""
        return None

    def provide(self) -> Provided:
        return Provided(False, {})


def of(line: Line, given: object, state_dir: str, python: str | None) -> Runtime:
    if not given:
        return Runtime()
    problems: list[str] = []
    fields = Fields(given, "vllm_runtime", problems)
    fields.allow("lock", "index")
    path, index = os.path.expanduser(fields.text("lock", required=True)), fields.texts("index")
    if not all("://" in url and len(url.split()) == 1 for url in index):
        fields.problem("'index' must be a URL, or a list of them.")
    refuse("Write `vllm_runtime: {lock: FILE}`. Nothing was changed.", problems)
    return Locked(line, lock.read(Path(path if os.path.isabs(path) else line.find(path))), index, state_dir, python)


def of_host(line: Line) -> Runtime:
    return of(line, *(line.variables[name] for name in ("vllm_runtime", "vllm_state_dir", "vllm_python")))


class Locked(Runtime):
    """With any `indexes`, the node downloads for itself."""

    def __init__(self, line: Line, locked: lock.Lock, indexes: list[str], state_dir: str, python: str | None) -> None:
        self.line, self.lock, self.indexes = line, locked, indexes
        env = line.variables.download_env() if indexes else line.variables["vllm_env"]
        self._options = {"state_dir": state_dir, "python": python, "env": env, "index": indexes}

    @property
    def for_node(self) -> dict[str, Any]:
        return {"digest": self.lock.digest}

    def provide(self) -> Provided:
        answer = self._ask(hashes=[sha for package in self.lock.packages for sha in package.hashes])
        if "lack" in answer:
            lack = codec.decode(Lack, answer["lack"])
            target = codec.decode(Target, lack.target)
            packages = self.lock.selected(target.markers)
            if self.line.check_mode:
                return Provided(True, {})
            self._install(packages, target, lack)
        return Provided("lack" in answer, {"python": answer["python"]})

    def _ask(self, **parts: Any) -> dict[str, Any]:
        return self.line.call({**self._options, "step": codec.encode(Step(self.lock.digest, **parts))}, "runtime")

    def _install(self, packages: list[lock.Package], target: Target, lack: Lack) -> None:
        pip, say = downloads.installer(self.lock, target), self.line.say
        held, wheels = {} if self.indexes else target.choose(packages, lack.held), {}
        if not self.indexes:
            say(f"making the environment of {self.lock.path.name}: {len(packages) - len(held)} wheels to send")
            wheels = downloads.wheels(self.lock, [each for each in packages if each.name not in held], target, say)
        size = self._send([*[pip] * (pip.sha not in lack.held), *wheels.values()], lack)
        install = Install(
            uuid.uuid4().hex,
            pip.sha,
            {package.name: package.version for package in packages},
            {**held, **{name: wheel.sha for name, wheel in wheels.items()}},
            [package.line for package in packages if self.indexes],
        )
        say(f"installing {len(packages)} packages, after {size / (1 << 20):.0f} MiB were sent")
        while "installed" in (answer := self._ask(install=install)):
            say(_installing(answer["installed"], len(packages)))

    def _send(self, files: list[File], lack: Lack) -> int:
        """Returns how many bytes that took."""
        paths = {file.sha: file.path for file in files}
        items = {sha: Item(path.name, path.stat().st_size) for sha, path in paths.items()}
        begun = {sha: at for sha, at in lack.begun.items() if sha in items and at <= items[sha].size}
        sending = Transfer("wheels", items, {**dict.fromkeys(items, 0), **begun}, self.line.say)
        size, names = sending.remaining, {sha: item.name for sha, item in items.items()}
        installing.refuse_size("the wheels", size, lack.free, lack.state_dir)

        def take(parcel: str) -> Receipt:
            return codec.decode(Receipt, self._ask(parcel=parcel, names=names)["receipt"])

        sending.to_node(self.line, paths.__getitem__, take)
        return size


def _installing(installed: int, count: int) -> str:
    if not installed:
        return f"pip is reading the {count} wheels"
    return f"installing wheel {installed + 1} of {count}" if installed < count else "compiling the packages' bytecode"
