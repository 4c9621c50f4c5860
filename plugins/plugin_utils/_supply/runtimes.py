"""Reads vllm_runtime, and gives a node what that names."""

from __future__ import annotations

import base64
import os
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError, given, refuse
from ...module_utils._operations.stage import Answer
from ...module_utils._runtime import bringing, images, installing
from ...module_utils._runtime.bringing import Standing, Verb
from ...module_utils._runtime.installing import Install, Lack, Step
from ...module_utils._runtime.pulling import Found, Variant, Wanted
from ...module_utils._store import codec
from ...module_utils._store.parcels import Receipt
from ...module_utils._supervisor import containers
from .._base.board import Board
from .._inputs.fields import Fields
from . import downloads, lock, registry
from .downloads import File, Target
from .registry import NoAnswer, Registry
from .transfer import Item, Line, Transfer, amount


class Provided(NamedTuple):
    changed: bool
    place: dict[str, Any]  # the options that lead a module into the runtime. Check mode may leave none.


class Runtime:
    """The node's own install, and the interface of the others."""

    @property
    def for_node(self) -> dict[str, Any] | None:
        """As a request names it."""
        return None

    @property
    def secret_options(self) -> dict[str, Any]:
        """For the stage module."""
        return {}

    def is_the_fleets(self, answer: Answer) -> bool:
        """Whether the stage module has taken the same runtime as on the other nodes."""
        return True

    def provide(self) -> Provided:
        return Provided(False, {})


def of(line: Line, given: object, state_dir: str, python: str | None) -> Runtime:
    if not given:
        return Runtime()
    problems: list[str] = []
    fields = Fields(given, "vllm_runtime", problems)
    headline = "Write `vllm_runtime: {lock: FILE}` or `vllm_runtime: {image: NAME}`. Nothing was changed."
    if "image" in fields:
        fields.allow("image", "engine", "options", "relies_on")
        image, engine = fields.text("image", required=True), fields.text("engine", choices=containers.NAMES)
        options, relies_on = fields.texts("options"), fields.texts("relies_on", choices=("Entrypoint", "Cmd"))
        refuse(headline, problems)
        return InImage(line, Wanted(image, "", engine or None, images.read_options(options), relies_on), state_dir)
    fields.allow("lock", "index", "image")
    path, index = os.path.expanduser(fields.text("lock", required=True)), fields.texts("index")
    if not all("://" in url and len(url.split()) == 1 for url in index):
        fields.problem("'index' must be a URL, or a list of them.")
    refuse(headline, problems)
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


class InImage(Runtime):
    """The same image for the whole fleet. A node pulls it, or else gets it through the controller."""

    def __init__(self, line: Line, asked: Wanted, state_dir: str) -> None:
        self.line, self.state_dir, self.board = line, state_dir, Board("images")
        name = registry.parse(asked.image)
        self.login = _login(line.variables["vllm_registry_login"]) if _has_login(line, name.host) else None
        self.registry = Registry(name, self.login)
        plain = replace(asked, source=str(name) if name.host else "")
        self.wanted = self._resolved(plain) if name.host else plain
        if self.wanted.is_public:
            self.login = None

    def _resolved(self, plain: Wanted) -> Wanted:
        def ask() -> Any:
            try:
                found = replace(plain, variants=self.registry.resolve(), ticket=uuid.uuid4().hex)
                return codec.encode(replace(found, is_public=not self.registry.has_sent_login))
            except NoAnswer as error:
                return codec.encode(replace(plain, why_not=str(error), ticket=uuid.uuid4().hex))

        first = codec.decode(Wanted, self.board.once(plain.source, ask, attempts=1))
        return replace(
            plain, variants=first.variants, why_not=first.why_not, ticket=first.ticket, is_public=first.is_public
        )

    @property
    def for_node(self) -> dict[str, Any]:
        return dict(codec.encode(self.wanted))

    @property
    def secret_options(self) -> dict[str, Any]:
        return {"login": self.login} if self.login and not self.wanted.variants else {}

    def is_the_fleets(self, answer: Answer) -> bool:
        """Where each node's engine looks the name up, the first one decides. One that differs then wants that."""
        found = answer.image
        if self.wanted.variants or found is None:
            return True
        about = f"{self.wanted.image} on {found.architecture}"
        first = codec.decode(Found, self.board.once(about, lambda: codec.encode(found)))
        if first.id != found.id and (first.is_assumed or found.is_assumed):
            raise FleetError(
                f"{self.wanted.why_not} The nodes have different images of that name, so nothing was stopped. Run "
                f"again later, or name one in vllm_runtime: {first.source} or {found.source}."
            )
        if first.id != found.id:
            self.wanted = replace(self.wanted, variants={first.architecture: Variant(first.id, first.source)})
        elif found.is_assumed:
            Display().warning(
                f"{self.wanted.why_not} The servers keep the image that they have, {found.id[7:19]}. "
                "If its tag has moved, a later deploy follows it."
            )
        elif answer.changed and self.wanted.why_not:
            self.line.say(f"image: the node's engine has looked the name up. {self.wanted.why_not}")
        return first.id == found.id

    def provide(self) -> Provided:
        before = self._ask(Verb.LOOK)
        after = before if before.found or self.line.check_mode else self._bring(before)
        if after.found is None:
            return Provided(True, {})
        image = {"engine": after.engine, "id": after.found.id, "ref": self.wanted.image, "options": self.wanted.options}
        return Provided(not before.found, {"image": image})

    def _bring(self, before: Standing) -> Standing:
        variant = self.wanted.variants.get(before.architecture)
        try:
            return self._await(Verb.PULL, before)
        except FleetError as error:
            if not (variant and variant.blobs):
                raise FleetError(f"{error}\n{self.wanted.why_not}".strip()) from error
            self.line.say(f"image: the node cannot pull it, so the controller sends it. {str(error).splitlines()[-1]}")
        self._send(variant)
        return self._await(Verb.LOAD, before)

    def _await(self, verb: Verb, before: Standing) -> Standing:
        began = time.monotonic()
        self.line.say(f"image: {verb.value}ing {self.wanted.image}")
        while not (standing := self._ask(verb)).found:
            written = amount(max(before.free - standing.free, 0))
            self.line.say(f"image: {verb.value}ing for {time.monotonic() - began:.0f} s, with {written} written")
        return standing

    def _send(self, variant: Variant) -> None:
        items = {blob.sha: Item(f"layer {blob.sha[:12]}", blob.size) for blob in variant.blobs}

        def file(sha: str) -> Path:
            def download() -> bool:
                number = list(items).index(sha) + 1
                self.line.say(f"image: the controller gets part {number} of {len(items)} ({amount(items[sha].size)})")
                self.registry.download(sha, self.board.folder / sha)
                return True

            self.board.once(sha, download)
            return self.board.folder / sha

        sending = Transfer("image", items, given(self._ask(Verb.EXPECT).receipt).lacking, self.line.say)
        sending.to_node(self.line, file, lambda parcel: given(self._ask(Verb.TAKE, parcel).receipt))

    def _ask(self, verb: Verb, parcel: str = "") -> Standing:
        options = {"state_dir": self.state_dir, "image": codec.encode(bringing.Step(verb, self.wanted, parcel))}
        return codec.decode(Standing, self.line.call({**options, "login": self.login}, "runtime"))


def _has_login(line: Line, host: str) -> bool:
    """It is for the registry of the server's image, and an upgrade may be from another."""
    own = (line.variables["vllm_runtime"] or {}).get("image")
    return bool(host) and (not own or registry.parse(str(own)).host == host)


def _login(login: Mapping[str, Any] | None) -> str | None:
    """As a registry takes it."""
    if not login:
        return None
    if set(login) != {"username", "password"} or not all(isinstance(each, str) and each for each in login.values()):
        raise FleetError("vllm_registry_login needs `username` and `password`, each a text that is not empty.")
    return base64.b64encode(f"{login['username']}:{login['password'].rstrip(chr(10))}".encode()).decode()
