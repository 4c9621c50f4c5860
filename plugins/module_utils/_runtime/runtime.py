"""Where a release's interpreter and packages are: name its roots, and run a program there."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any, Mapping, Sequence

from .._base import children, paths
from .._base.children import Account, Finished
from .._base.errors import refuse
from .._probe import compilers, gpus, node, platforms
from .._probe.installs import TIMEOUT, Installs
from .._records.image import Image
from .._records.needs import Need, Needs
from .._records.release import Release
from .._records.request import Request
from .._store import codec
from .._store.store import Store
from .._supervisor import containers
from .._supervisor.containers import Container, Mount
from .._supervisor.supervisor import Supervisor
from . import environments, images
from .pulling import Depot, Found, Wanted

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang++", "nvcc")
_WHICH = "import shutil, sys; sys.exit(not shutil.which(sys.argv[1]))"


class Runtime(Installs):
    """The node's own install, or the environment of a lock. `env` is the server's. Making one starts nothing."""

    if_model_is_missing: Sequence[str] = ()  # what else its user should know then

    def run(
        self,
        argv: Sequence[str],
        timeout: float,
        env: Mapping[str, str],
        folder: str = "/",
        account: Account | None = None,
    ) -> Finished:
        return children.run(argv, timeout, env, folder, account)

    def run_helper(
        self,
        helper: ModuleType,
        request: object,
        env: Mapping[str, str],
        timeout: float,
        account: Account | None,
        like: Supervisor | None = None,
    ) -> tuple[Finished, Any]:
        """With `like`, it is confined as that one's server will be."""
        runner, below = self._for_helper(like)
        return children.run_helper(helper, request, self.python, env, timeout, account, runner, below)

    def _for_helper(self, like: Supervisor | None) -> tuple[children.Runner, str | None]:
        """What runs it, and where its files lie. A unit has a /tmp of its own."""
        return (like.run_like_the_server, like.store.path("overlays")) if like else (self.run, None)

    def sharing(self, *mounts: Mount) -> Runtime:
        """The same, for programs that need these of the node's files."""
        return self

    def fetch(self, root: str) -> None:
        """Before a root's files are read."""

    def inside(self, path: str) -> str:
        """What its programs call one of its roots, or a path in one."""
        return path

    def native_program(self) -> str:
        """A file on the node that was built for the same kind of machine as the interpreter."""
        return str(self.interpreter["executable"])

    def tools(self) -> list[object]:
        """What tells it from another with the same packages, as far as a script can."""
        found = (shutil.which(name, path=self.env.get("PATH")) for name in _COMPILERS)
        return [each and os.path.getsize(each) for each in found]

    def has_program(self, name: str, env: Mapping[str, str]) -> bool:
        return self.run([self.python, "-IS", "-c", _WHICH, name], TIMEOUT, env).ok

    def lack_for_extensions(self, facts: Mapping[str, Any]) -> str | None:
        """Why its server could not compile a Python extension."""
        return compilers.lack_for_extensions(facts["python"]["include"], self.env)

    def fresh_gpus(self, python: str | None, env: Mapping[str, Any]) -> dict[str, Any]:
        """The facts about GPUs that `observe` has only remembered for these arguments, as they are now."""
        return {}

    def absence(self) -> str | None:
        """If the node has lost what runs its interpreter."""
        return None


class InImage(Runtime):
    """Its programs run in throwaway containers, and its roots are copies on the node."""

    if_model_is_missing = ("A model within the image is not served from there. Copy it out, as with `docker cp`.",)

    def __init__(self, container: Container, env: Mapping[str, str]) -> None:
        super().__init__(container.python, env)
        self.container, self.image = container, container.image

    def run(
        self,
        argv: Sequence[str],
        timeout: float,
        env: Mapping[str, str],
        folder: str = "/",
        account: Account | None = None,
    ) -> Finished:
        is_there = folder == "/" or any(paths.is_within(folder, each.target) for each in self.container.mounts)
        runtime = self if is_there else self.sharing(Mount(folder, folder, is_writable=True))
        return runtime.container.run(argv, timeout, env, folder, account)

    def _for_helper(self, like: Supervisor | None) -> tuple[children.Runner, str | None]:
        return self.run, self.image.folder

    def sharing(self, *mounts: Mount) -> InImage:
        return InImage(replace(self.container, mounts=[*self.container.mounts, *mounts]), self.env)

    def fetch(self, root: str) -> None:
        if paths.is_within(root, self.image.copy) and os.path.isdir(root):
            images.remembered(replace(self.image, options=[]), self.python, "fetch", {"path": self.inside(root)})

    def inside(self, path: str) -> str:
        return self.image.inside(path)

    def native_program(self) -> str:
        return sys.executable

    def tools(self) -> list[object]:
        return [self.image.id]

    def lack_for_extensions(self, facts: Mapping[str, Any]) -> str | None:
        lack = facts["python"]["lacks"]
        return f"in the image {lack}" if lack else None

    def fresh_gpus(self, python: str | None, env: Mapping[str, Any]) -> dict[str, Any]:
        facts = images.observe(self.image, python, env, afresh=True)
        return {name: facts[name] for name in ("gpus", "gpu_error")}

    def absence(self) -> str | None:
        image = self.image
        is_there = self.container.engine.inspect(image.id)
        return None if is_there else f"{image.engine} no longer has its image, {image.ref} with the id {image.id}."

    def is_standard(self, top: str) -> bool:
        return bool({top, top.split(".")[0] + ".py"}.intersection(self.interpreter["standard"]))

    def _ask(self, names: list[str]) -> dict[str, Any]:
        env = {name: value for name, value in self.env.items() if name.startswith(("PYTHON", "LD_"))}
        answer = images.remembered(
            self.image, self.python, "describe", {"python": self.python, "env": env, "names": names}
        )
        refuse(
            "`options` in vllm_runtime mounts these among the image's packages, where no pin and no rollback would "
            "cover them. Put those files into a pack:",
            (
                target
                for target in containers.mounted_by(self.image.options)
                if any(paths.is_within(target, site) or paths.is_within(site, target) for site in answer["path"])
            ),
        )
        for hooked in (answer["before_path"], answer["after_path"]):
            hooked.update({name: list(map(self.image.outside, found)) for name, found in hooked.items()})
        sites = list(map(self.image.outside, answer["path"]))
        return {**answer, "path": sites, "purelib": self.image.outside(answer["purelib"])}


def of(python: str, env: Mapping[str, str], image: Image | None = None, platform: str = "cpu") -> Runtime:
    """`platform` decides which GPUs an image's programs get."""
    return InImage(Container(image, python, platform), env) if image else Runtime(python, env)


def of_release(release: Release, python: str) -> Runtime:
    return of(python, release.env, release.image, release.platform)


def of_facts(facts: Mapping[str, Any], env: Mapping[str, Any], image: Image | None) -> Runtime:
    return of(facts["python"]["executable"], platforms.service_environment(facts["env"], env), image)


def locate(request: Request, login: str | None, read_only: bool) -> tuple[Request, Found | None] | Needs:
    """The request with the interpreter or the image that its `runtime` names, once the node has that."""
    store = Store(request.state_dir)
    if request.runtime and "image" in request.runtime:
        wanted = codec.decode(Wanted, request.runtime)
        depot = Depot(store, wanted, login)
        found = depot.present(read_only)
        if found is None:
            return Needs(Need.RUNTIME, f"The image {wanted.image} has gone from the node. Run again.")
        is_baked = request.server and request.server.manager == "baked"  # on a machine without the node's devices
        options = [] if is_baked else wanted.options
        image = images.opened(store, depot.engine, wanted.image, found.id, options, read_only)
        return replace(request, image=image), found
    python = request.interpreter and os.path.expanduser(os.path.expandvars(request.interpreter))
    if not request.runtime:
        return replace(request, interpreter=python), None
    environment = environments.of_lock(store, request.runtime["digest"], environments.base_python(python, request.env))
    if not environment.is_ready():
        return Needs(Need.RUNTIME, "The node lacks the lock's environment. Run again.")
    return replace(request, interpreter=environment.python, environment=environment.name), None


def observe(
    python: str | None, env: Mapping[str, Any], image: Image | None = None, gpu_deadline: float = gpus.DEADLINE
) -> dict[str, Any]:
    """The node's facts. The folder of their vLLM can be read."""
    if image is None:
        return node.observe(python, env, gpu_deadline)
    facts = images.observe(image, python, env)
    runtime = of_facts(facts, env, image)
    for root in runtime.find("vllm")[:1]:
        runtime.fetch(root.path)
    return facts
