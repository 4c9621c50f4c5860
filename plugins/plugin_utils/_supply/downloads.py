"""The wheels that nodes lack, and the pip that installs them. Each is fetched once for all hosts of a run."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Dict, Iterable, Mapping, NamedTuple, Optional, Sequence

from packaging import tags
from packaging.utils import parse_wheel_filename

from ...module_utils._base import children, digests
from ...module_utils._base.errors import FleetError
from ...module_utils._runtime import environments, installing
from .._base.board import Board
from . import pips
from .lock import Lock, Package

AT_ONCE = 16  # wheels for one run of pip, which takes a second to start
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc's minor version
# Older pips hold a whole download in memory for their cache.
_PIP = ("download", "--quiet", "--no-input", "--disable-pip-version-check", "--no-cache-dir", "--no-deps")


class File(NamedTuple):
    path: Path
    sha: str


@dataclass(frozen=True)
class Target:
    """A node's interpreter."""

    markers: Dict[str, str]
    abi: str
    glibc: Optional[str]

    def __str__(self) -> str:
        library = f"glibc {self.glibc}" if self.glibc else "no glibc"
        return f"Python {self.markers['python_version']} on {self.markers['platform_machine']} with {library}"

    def platforms(self) -> list[str]:
        """The best come first."""
        names: list[str] = []
        for minor in range(int(self.glibc.split(".")[1]) if self.glibc else 0, 4, -1):
            names += filter(None, (f"manylinux_2_{minor}", _OLD_NAMES.get(minor)))
        return [f"{name}_{self.markers['platform_machine']}" for name in (*names, "linux")]

    def choose(self, packages: Iterable[Package], files: Mapping[str, str]) -> dict[str, str]:
        """For each package, the hash of a wheel that suits this node, if `files` (names by hash) has one."""
        major, minor = map(int, self.markers["python_version"].split("."))
        suitable = {
            *tags.cpython_tags((major, minor), [self.abi], self.platforms()),
            *tags.compatible_tags((major, minor), f"cp{major}{minor}", self.platforms()),
        }
        found = ((package.name, sha) for package in packages for sha in package.hashes if sha in files)
        return {name: sha for name, sha in found if suitable & parse_wheel_filename(files[sha])[3]}


def installer(lock: Lock, target: Target) -> File:
    """A pip that runs on the node, which so needs none of its own. It is downloaded only if the controller has none."""
    python = target.markers["python_version"]
    usable = [pip for pip in pips.at_hand() if pip.admits(python)]
    for pip in usable:
        if pip.knows(python):
            return _archived(pip, python)
    (release,) = (each for each in pips.RELEASES if each.applies_to(target.markers))
    for sources in [lock.sources, []] if lock.sources else [[]]:  # a lock's own index need not have pip
        try:
            return _archived(
                pips.Pip(wheels(lock._replace(sources=sources), [release], target)["pip"].path, ""), python
            )
        except FleetError as error:
            failure = error
    if usable:
        return _archived(usable[0], python)
    raise FleetError(
        f"No pip on the controller runs on the node's Python {python}, and pip {release.version} could not be "
        f"downloaded. Put its wheel into a folder that the lock names with --find-links.\n{failure}"
    )


def _archived(pip: pips.Pip, python: str) -> File:
    board = Board(f"pip-for-{python}")
    archive = board.folder / installing.INSTALLER

    def make() -> str:
        pip.archive(str(archive))
        return digests.of_file(str(archive))

    return File(archive, board.once("archive", make))


def wheels(
    lock: Lock, packages: Sequence[Package], target: Target, say: Callable[[str], object] = str
) -> dict[str, File]:
    """By package."""
    board = Board("wheels")
    folder = board.folder / "files"
    folder.mkdir(exist_ok=True)

    def at_hand() -> dict[str, File]:
        files = {path.parent.name: path for path in folder.glob("*/*.whl")}
        chosen = target.choose(packages, {sha: path.name for sha, path in files.items()})
        return {name: File(files[sha], sha) for name, sha in chosen.items()}

    with board.turn("downloading"):
        found = at_hand()
        lacking = [package for package in packages if package.name not in found]
        for first in range(0, len(lacking), AT_ONCE):
            some = lacking[first : first + AT_ONCE]
            say(f"the controller gets wheels {first + 1} to {first + len(some)} of {len(lacking)}")
            _download(lock, some, target, folder)
        return at_hand()


def _download(lock: Lock, packages: Sequence[Package], target: Target, folder: Path) -> None:
    """pip knows the user's indexes, proxy and credentials, and checks the hashes."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        wanted = Path(work, "wanted.txt")
        wanted.write_text("\n".join([*lock.sources, *(package.line for package in packages)]), encoding="utf-8")
        argv = [*pips.command(), *_PIP, "--require-hashes", "--only-binary=:all:", "--implementation=cp"]
        argv += [f"--python-version={target.markers['python_full_version'].rstrip('+')}", f"--abi={target.abi}"]
        argv += [*(f"--platform={name}" for name in target.platforms()), f"--dest={work}", f"--requirement={wanted}"]
        env = {**os.environ, "PIP_CONSTRAINT": os.devnull, "TMPDIR": work}  # the lock alone decides the versions
        finished = children.run(argv, environments.TIMEOUT, env, os.getcwd())
        if not finished.ok:
            raise FleetError(
                f"The controller cannot get the wheels of {lock.path} for {target}, and nothing was stopped. "
                + installing.explain(finished)
            )
        for wheel in Path(work).glob("*.whl"):
            home = folder / digests.of_file(str(wheel))
            home.mkdir(exist_ok=True)
            wheel.rename(home / wheel.name)
