"""The vLLM that a fleet might move to, unpacked on the controller. Nothing of it is installed or run."""

from __future__ import annotations

import os
import re
import venv
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Collection, Iterator, NamedTuple, cast

from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from ...module_utils._base import children
from ...module_utils._base.errors import FleetError
from ...module_utils._files import wheels
from ...module_utils._probe.platforms import service_environment
from ...module_utils._runtime import images, pulling, runtime
from ...module_utils._runtime.bringing import Arrival, Verb
from ...module_utils._runtime.runtime import Runtime
from ...module_utils._store.store import Store
from .._supply import lock, pips, runtimes
from .._supply.transfer import Line

DOWNLOAD_TIMEOUT = 3600
_FORMS = (
    'Give a version in quotes, such as "0.36.0", the path of a wheel, a lock or a site-packages folder, or '
    "`{image: NAME}`."
)
# The nodes' wheels, whatever the controller is.
_PLATFORMS = ["linux", "manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{n}" for n in range(5, 60))]
_NODES = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}


class Candidate(NamedTuple):
    installs: Runtime
    locked: dict[str, str]  # the versions in a lock, by canonical name


class Sources:
    """What the user has named. Of a lock, only the packages in `wanted` are fetched."""

    def __init__(self, given: object, find: Callable[[str], str], wanted: Collection[str]) -> None:
        self.folders: list[str] = []
        self.wheels: list[str] = []
        self.downloads: list[tuple[str, list[str]]] = []  # lines for pip, and the folder that their paths start in
        self.locked: dict[str, str] = {}
        self._find, self._wanted = find, set(map(canonicalize_name, wanted))
        if given in (None, "", []):
            raise FleetError(f"vllm_upgrade_to is not set. {_FORMS}")
        self.image = given if isinstance(given, dict) and "image" in given else None
        for entry in [] if self.image else given if isinstance(given, list) else [given]:
            self._add(entry["lock"] if isinstance(entry, dict) and "lock" in entry else entry)

    def _add(self, entry: object) -> None:
        if not isinstance(entry, str):  # YAML reads 0.10 as 0.1
            raise FleetError(f"vllm_upgrade_to has {entry!r}, which is no text. {_FORMS}")
        entry = entry.strip()
        if re.fullmatch(VERSION_PATTERN, entry, re.VERBOSE | re.IGNORECASE):
            entry = f"vllm=={entry}"
        if re.fullmatch(r"\w[\w.-]*\s*==\s*[\w.+!-]+", entry):
            self.downloads.append(("/", [entry]))
            return
        expanded = os.path.expanduser(entry)
        try:
            path = Path(expanded if os.path.isabs(expanded) else self._find(expanded))
        except FleetError as error:
            raise FleetError(f"vllm_upgrade_to: {error} {_FORMS}") from error
        if not path.exists():
            raise FleetError(f"vllm_upgrade_to names {path}, which does not exist on the controller. {_FORMS}")
        if path.is_dir():
            self.folders.append(str(path))
        elif path.suffix == ".whl":
            self.wheels.append(str(path))
        else:
            self.downloads.append((str(path.parent), list(self._of_lock(path))))

    def _of_lock(self, path: Path) -> Iterator[str]:
        try:
            found = lock.read(path, needs_hashes=False)
        except FleetError as error:
            raise FleetError(f"{path} is no lock: {error.problems[0]} {_FORMS}") from error
        yield from found.sources
        for package in found.packages:
            if package.applies_to(_NODES):
                self.locked[package.name] = package.version
                yield from [package.line] if package.name in self._wanted else []


@contextmanager
def in_image(line: Line, given: object, home: Path) -> Iterator[Candidate]:
    """With the controller's own engine. An image that is pulled for this is deleted afterwards."""
    store = Store(str(home / "state"))
    wanted = cast(runtimes.InImage, runtimes.of(line, given, store.folder, None))
    try:
        depot = Arrival(store, wanted.wanted, wanted.login)
        found = depot.step(Verb.LOOK, "", read_only=False).found
        while found is None:
            line.say(f"image: pulling {wanted.wanted.image}")
            found = depot.step(Verb.PULL, "", read_only=False).found
        # Its options are for the nodes' hardware.
        image = images.opened(store, depot.engine, wanted.wanted.image, found.id, [], read_only=False)
        facts = runtime.observe(None, {}, image)
    except FleetError as error:
        raise FleetError(
            f"vllm_upgrade_to names an image, so the controller is the node that reads it. {error}"
        ) from error
    try:
        if not facts["packages"]["vllm"]:
            raise FleetError(f"The python3 of {image.ref} finds no vLLM with its metadata. Name another image.")
        yield Candidate(runtime.of_facts(facts, {}, image), {})
    finally:
        pulling.collect(store, ())


def obtain(sources: Sources, home: Path) -> Candidate:
    """`home` is for these sources alone. What an earlier call has left there is used."""
    site, python = home / "site", home / "python"
    if not site.exists():
        partial = home / "partial"
        partial.mkdir(parents=True, exist_ok=True)
        for number, (start, lines) in enumerate(sources.downloads):
            for wheel in _download(lines, start, home / f"wheels-{number}"):
                _unpack(wheel, partial)
                wheel.unlink()
        for path in sources.wheels:
            _unpack(Path(path), partial)
        venv.create(python, symlinks=True)  # which sees none of the controller's packages
        partial.rename(site)
    env = service_environment({"PYTHONPATH": os.pathsep.join([str(site), *sources.folders])})
    installs = Runtime(str(python / "bin" / "python"), env)
    if not any(root.version for root in installs.find("vllm")):
        raise FleetError(f"vllm_upgrade_to holds no vLLM with its metadata. {_FORMS}")
    return Candidate(installs, sources.locked)


def _download(lines: list[str], start: str, folder: Path) -> list[Path]:
    """pip knows the user's index, proxy and credentials, and checks a lock's hashes."""
    names = [line.split()[0] for line in lines if not line.startswith("-")]
    if not names:
        return []
    folder.mkdir(exist_ok=True)
    (folder / "wanted.txt").write_text("\n".join(lines), encoding="utf-8")
    argv = [*pips.command(), "download", "--quiet", "--no-input", "--no-deps", "--only-binary=:all:"]
    argv += ["--ignore-requires-python", *(f"--platform={name}_x86_64" for name in _PLATFORMS)]
    env = {**os.environ, "PIP_CONSTRAINT": os.devnull, "TMPDIR": str(folder)}
    finished = children.run([*argv, f"--dest={folder}", "-r", f"{folder}/wanted.txt"], DOWNLOAD_TIMEOUT, env, start)
    if not finished.ok:
        raise FleetError(
            f"Cannot download {', '.join(names)}. Correct it, or set vllm_upgrade_to to a wheel's path.\n"
            f"pip {finished.explain()}"
        )
    return sorted(folder.glob("*.whl"))


def _unpack(wheel: Path, site: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            wheels.check_size(archive.infolist(), wheel.name)
            for top in {name.split("/")[0] for name in archive.namelist() if re.fullmatch(r"\w+/__init__\.py", name)}:
                if (site / top).exists():
                    raise FleetError(f"vllm_upgrade_to names {top} twice. Check one version at a time.")
            archive.extractall(site)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FleetError(f"{wheel} is not a sound wheel ({error}). Download it again.") from error
