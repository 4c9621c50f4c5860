"""Makes an environment with a pip from the controller, while the old server keeps serving."""

from __future__ import annotations

import functools
import os
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, Optional

from .._base import children, durable, jobs, paths
from .._base.errors import MAKE_ROOM, FleetError
from .._probe.platforms import service_environment
from .._store import codec
from .._store.store import Store
from . import environments, installing_helper
from .environments import Environment, Record
from .wheel_cache import WheelCache

SPARE = 256 << 20  # what an install leaves to the server that is running
BLOCK = 4096
INSTALLER = "pip.zip"  # its name in the wheel cache
_INHERITED = ("http_proxy", "https_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir", "pip_cert")
# What pip prints, and what that means.
_CAUSES = {
    "DO NOT MATCH THE HASHES": (
        "A wheel has a hash that the lock does not list. Either the wheel was altered, or the lock was made for "
        "another platform."
    ),
    "is not a supported wheel": "A wheel is for another platform or Python. Make the lock for this node's.",
    "No matching distribution": (
        "No wheel of a package was found for this node's platform and Python. Check that the index can be reached and "
        "has one, or make the lock for this node's."
    ),
    "requires a different Python": "A package needs another Python. Set vllm_python to one that it supports.",
    "No space left on device": "The disk is full. Free some space.",
}


@dataclass(frozen=True)
class Install:
    ticket: str
    installer: str  # the hash of pip's archive
    packages: Dict[str, str]
    wheels: Dict[str, str] = field(default_factory=dict)  # by package: a hash in the wheel cache
    lines: List[str] = field(default_factory=list)  # or the lock's own lines, for an index


@dataclass(frozen=True)
class Step:
    """One call of the action plugin. It asks what is here, sends the rest, and has it installed."""

    lock: str
    hashes: List[str] = field(default_factory=list)
    parcel: str = ""  # its path
    names: Dict[str, str] = field(default_factory=dict)  # of the wheels in that, by hash
    install: Optional[Install] = None


@dataclass(frozen=True)
class Lack:
    """A node without the environment."""

    target: Dict[str, Any]  # its interpreter
    held: Dict[str, str]  # the names of the wheels that it has, by hash
    begun: Dict[str, int]  # how many bytes it has of others
    free: int
    state_dir: str


def answer(store: Store, base: str, step: Step, index: list[str]) -> dict[str, Any]:
    environment = environments.of_lock(store, step.lock, base)
    result: dict[str, Any] = {"changed": False, "python": environment.python}
    if install := step.install:
        work = functools.partial(_make, environment, base, install, index)
        is_done = jobs.attend(f"{environment.folder}.job", install.ticket, environment.is_ready, work)
        return {**result, "changed": True, **({} if is_done else {"installed": len(environment.metadata())})}
    if step.parcel:
        with environments.changing(store):
            return {"changed": True, "receipt": codec.encode(WheelCache(store).take(step.parcel, step.names))}
    if environment.is_ready():
        return result
    return {**result, "changed": True, "lack": codec.encode(_describe(store, base, step.hashes))}


def explain(pip: children.Finished) -> str:
    cause = next((cause for text, cause in _CAUSES.items() if text in pip.output), "Put right what pip says.")
    return f"{cause}\npip {pip.explain()}"


def refuse_size(what: str, size: int, free: int, folder: str) -> None:
    if size + SPARE > free:
        raise FleetError(
            f"The disk of {folder} has {free >> 20} MiB free, and {what} would take {size >> 20} MiB and leave under "
            f"{SPARE >> 20}. Nothing was stopped. {MAKE_ROOM}"
        )


def _describe(store: Store, base: str, hashes: list[str]) -> Lack:
    finished, target = children.run_helper(installing_helper, None, base, service_environment(), 60)
    if not finished.ok:
        raise FleetError(f"The interpreter {base} {finished.explain()}\nSet vllm_python to a working Python.")
    cache = WheelCache(store)
    held = cache.sound({*hashes, *cache.named(INSTALLER)})
    return Lack(target, held, cache.begun(), paths.free(store.folder), store.folder)


def _make(environment: Environment, base: str, install: Install, index: list[str]) -> None:
    store = environment.store
    installer, *wheels = (_cached(store, sha) for sha in (install.installer, *install.wheels.values()))
    environment.delete()
    room = paths.free(store.folder)
    refuse_size("the environment", sum(map(_unpacked, wheels)), room, store.folder)
    lines = [
        f"{name} @ {Path(wheel).as_uri()} --hash=sha256:{sha}"
        for (name, sha), wheel in zip(install.wheels.items(), wheels)
    ]
    os.umask(0o022)  # the server's account must read it. This process ends with the work.
    try:
        children.run_checked([base, "-I", "-m", "venv", "--without-pip", environment.folder], 600, {})
        _run_pip(environment, installer, lines + install.lines, index)
        taken = room - paths.free(store.folder)
        refuse_size("the environment", taken, room, store.folder)  # an index's wheels were not known before
        children.run_checked(["sync", "-f", environment.folder], environments.TIMEOUT, service_environment())
        record = Record(install.packages, [install.installer, *install.wheels.values()], environment.metadata())
        store.write(record, environments.FOLDER, environment.name, environments.RECORD)
    except (OSError, FleetError):
        environment.delete()
        raise


def _cached(store: Store, sha: str) -> str:
    path = WheelCache(store).find(sha)
    if path is None:
        raise FleetError(f"Another run has deleted a wheel from {store.folder}, and nothing was stopped. Run again.")
    return path


def _unpacked(wheel: str) -> int:
    """With bytecode, which is about as large again as its source."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            files = archive.infolist()
    except zipfile.BadZipFile as error:
        raise FleetError(f"{os.path.basename(wheel)} is no wheel ({error}). Correct the lock.") from error
    return sum((file.file_size // BLOCK + 1) * BLOCK * (1 + file.filename.endswith(".py")) for file in files)


def _run_pip(environment: Environment, installer: str, lines: list[str], index: list[str]) -> None:
    work = os.path.join(environment.folder, "tmp")  # /tmp may be too small for torch
    durable.make_folder(work, 0o700)
    wanted = os.path.join(work, "wanted.txt")
    sources = [f"--{'extra-' * bool(number)}index-url {url}" for number, url in enumerate(index)] or ["--no-index"]
    durable.write(wanted, "\n".join([*sources, *lines]).encode(), 0o600)
    inherited = {name: value for name, value in os.environ.items() if name.lower() in _INHERITED}
    env = service_environment(inherited, {"PIP_CONFIG_FILE": os.devnull, "TMPDIR": work})
    with zipfile.ZipFile(installer) as archive:  # from an archive, Python would compile each module twice
        archive.extractall(os.path.join(work, "installer"))
    request = {"pip": os.path.join(work, "installer", "pip"), "wanted": wanted}
    finished, __ = children.run_helper(installing_helper, request, environment.python, env, environments.TIMEOUT)
    if not finished.ok:
        raise FleetError(f"The environment could not be made, and nothing was stopped. {explain(finished)}")
    shutil.rmtree(work)
