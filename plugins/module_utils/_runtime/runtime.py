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
from .._probe import gpus, node, platforms
from .._probe.installs import Installs
from .._records.image import Image
from .._records.release import Release
from .._supervisor import containers
from .._supervisor.containers import Container, Mount
from . import images

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang++", "nvcc")


class Runtime(Installs):
    """The node's own install, or the environment of a lock. `env` is the server's. Making one starts nothing."""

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
        self, helper: ModuleType, request: object, env: Mapping[str, str], timeout: float, account: Account | None
    ) -> tuple[Finished, Any]:
        return children.run_helper(helper, request, self.python, env, timeout, account, self.run)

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


class InImage(Runtime):
    """Its programs run in throwaway containers, and its roots are copies on the node."""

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

    def run_helper(
        self, helper: ModuleType, request: object, env: Mapping[str, str], timeout: float, account: Account | None
    ) -> tuple[Finished, Any]:
        return children.run_helper(helper, request, self.python, env, timeout, account, self.run, self.image.folder)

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


def observe(
    python: str | None, env: Mapping[str, Any], image: Image | None = None, gpu_deadline: float = gpus.DEADLINE
) -> dict[str, Any]:
    """The node's facts. The folder of their vLLM can be read."""
    if image is None:
        return node.observe(python, env, gpu_deadline)
    facts = images.observe(image, python, env)
    runtime = of(facts["python"]["executable"], platforms.service_environment(facts["env"], env), image)
    for root in runtime.find("vllm")[:1]:
        runtime.fetch(root.path)
    return facts
