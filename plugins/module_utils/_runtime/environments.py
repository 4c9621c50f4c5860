"""Virtual environments that the collection makes from a lock, and owns.

runtimes/LOCK-PYTHON/                the environment, which never changes
runtimes/LOCK-PYTHON/fleetops.json   written last. A folder without it is an interrupted install.
"""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from glob import escape, glob
from typing import Any, Dict, Iterable, Iterator, List, Mapping

from .._base import digests, durable, locks, paths
from .._base.errors import FleetError, refuse
from .._probe import node
from .._probe.installs import Installs
from .._store.store import Store
from .wheel_cache import WheelCache

FOLDER = "runtimes"
RECORD = paths.ENVIRONMENT_RECORD
TIMEOUT = 3 * 3600


@dataclass(frozen=True)
class Record:
    packages: Dict[str, str]  # versions, by name
    wheels: List[str]  # hashes of what the wheel cache keeps for it
    metadata: List[str]  # the names of its .dist-info folders


class Environment:
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        self.folder = store.path(FOLDER, name)
        self.python = os.path.join(self.folder, "bin", "python")

    def record(self) -> Record | None:
        """None until the environment is whole."""
        return self.store.read(Record, FOLDER, self.name, RECORD)

    def is_ready(self) -> bool:
        record = self.record()
        refuse(
            f"The environment {self.folder} was changed by hand. Put the change into the lock, which makes a new one. "
            "Or stop the server, delete that folder and deploy again.",
            sorted(set(record.metadata).symmetric_difference(self.metadata())) if record else [],
        )
        return record is not None

    def metadata(self) -> list[str]:
        pattern = os.path.join(escape(self.folder), "lib", "*", "site-packages", "*.dist-info")
        return sorted(map(os.path.basename, glob(pattern)))

    def delete(self) -> None:
        if os.path.isdir(self.folder):
            with locks.locked(self.folder, TIMEOUT):  # an installer that has outlived its run
                durable.remove(os.path.join(self.folder, RECORD))
                durable.sync(self.folder)
                shutil.rmtree(self.folder)


def of_lock(store: Store, lock: str, base: str) -> Environment:
    """`lock` is its digest, and `base` the interpreter from `base_python`."""
    return Environment(store, f"{lock}-{digests.of_value(base)[:6]}")


def base_python(python: str | None, env: Mapping[str, Any]) -> str:
    """The program itself, and no link or version manager's shim, which may lead to another Python tomorrow."""
    return os.path.realpath(node.interpreter(python, env))


def locked(store: Store, name: str | None, installs: Installs) -> dict[str, str]:
    """The versions in the environment `name`, if there is one. `installs` is what its interpreter sees."""
    if name is None:
        return {}
    environment = Environment(store, name)
    record = environment.record()
    if record is None:
        raise FleetError(f"Another run has deleted {environment.folder}, and nothing was stopped. Run again.")
    found = (root.path for top in node.PACKAGES for root in installs.find(top)[:1] if top in record.packages)
    refuse(
        "The server would import these, and not those of vllm_runtime. Take them out of PYTHONPATH in vllm_env:",
        (path for path in found if not paths.is_within(path, environment.folder)),
    )
    return record.packages


@contextmanager
def changing(store: Store, timeout: float = TIMEOUT) -> Iterator[None]:
    """Not the store's lock: a rollback need not wait for an install."""
    durable.make_folder(store.path(FOLDER))
    with locks.locked(store.path(FOLDER), timeout):
        yield


def collect(store: Store, used: Iterable[str]) -> None:
    """Delete the environments that hold none of the paths in `used`, and the wheels that only they needed."""
    if not os.path.isdir(store.path(FOLDER)):
        return
    used = list(used)
    wheels: set[str] = set()
    with ExitStack() as held:
        try:
            held.enter_context(changing(store, timeout=0))
        except FleetError:  # another run is installing, and collects afterwards
            return
        for environment in (Environment(store, name) for name in os.listdir(store.path(FOLDER))):
            if any(paths.is_within(path, environment.folder) for path in used):
                record = store.read_disposable(Record, FOLDER, environment.name, RECORD)  # staging names a damaged one
                wheels.update(record.wheels if record else ())
            else:
                environment.delete()
        WheelCache(store).collect(wheels)
