"""The models that were brought to a node. Each is a folder of links, so that a file is stored once.

ID/NAME       a link to the file
ID.whole      a link to a copy that is kept as long as this one: see _store/migrations.py
files/SHA     whole and verified
incoming/SHA  the start of one
wanted        a link to the model that the inventory names, which stays although no release has it
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Dict, Iterable, Iterator, Mapping

from .._base import digests, durable, locks, paths
from .._base.errors import FleetError, refuse
from .._store import codec, migrations
from .._store.parcels import Inbox, Receipt
from .._store.releases import ID_LENGTH
from .._store.store import Store
from . import hashes

FOLDER = "fleet-models"  # a user may keep a `models` beside our files
SPARE = 512 << 20  # bytes that stay free, for the running server's log and for the deploy itself
_ID = re.compile(r"[0-9a-f]{12}")
_LOCK_SECONDS = 3600


@dataclass(frozen=True)
class File:
    sha: str
    size: int


@dataclass(frozen=True)
class Listing:
    """The files of a model that is brought to the nodes."""

    files: Dict[str, File]  # by name
    single: str = ""  # the name of a model that is one file

    def __post_init__(self) -> None:
        refuse_outside(self.files)

    @property
    def id(self) -> str:
        return digests.of_value(codec.encode(self))[:ID_LENGTH]

    @property
    def sizes(self) -> dict[str, int]:
        """By hash."""
        return {file.sha: file.size for file in self.files.values()}


def refuse_outside(names: Mapping[str, object]) -> None:
    outside = (name for name in names if {"", ".", ".."} & set(name.split("/")))
    refuse("The model names files outside its folder. Use one that has its own:", outside)


class Shelf:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.files, self.incoming, self._wanted = (store.path(FOLDER, name) for name in ("files", "incoming", "wanted"))
        self.inbox = Inbox(self.incoming)

    def path(self, model: Listing) -> str:
        """What the server is given."""
        return os.path.normpath(self.store.path(FOLDER, model.id, model.single))

    def lacking(self, model: Listing, read_only: bool) -> dict[str, int]:
        """By hash, how many bytes of each have arrived. A file that has been damaged since is lacking too."""
        present = [path for sha in model.sizes if os.path.isfile(path := os.path.join(self.files, sha))]
        whole = {sha for path, sha in hashes.learn(self.store, present, read_only).items() if path.endswith(sha)}
        return {sha: self.inbox.arrived(sha, size) for sha, size in model.sizes.items() if sha not in whole}

    def require_room(self, needed: int) -> None:
        free = paths.free(self.files)
        if needed and needed + SPARE > free:
            raise FleetError(
                f"The disk of {self.store.path(FOLDER)} has {free >> 20} MiB free, and the model needs "
                f"{(needed + SPARE) >> 20} MiB there. Nothing was stopped. Free some space, or keep fewer releases."
            )

    def want(self, model: Listing, core: str) -> None:
        """Makes its folder, whose links lead nowhere until the files have arrived."""
        with self.store.locked(create=True):
            for folder in (self.files, self.incoming):
                durable.make_folder(folder)
            own = self.store.path(FOLDER, model.id)
            links = {os.path.join(own, name): os.path.join(self.files, file.sha) for name, file in model.files.items()}
            _link({self._wanted: own, **links, **migrations.marks(own, core)})

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Excludes another run that brings the same files."""
        with locks.locked(self.incoming + "/", _LOCK_SECONDS):
            yield

    def take(self, parcel: str) -> Receipt:
        with self.receiving():
            return self.finish(self.inbox.unpack(parcel))

    def finish(self, sizes: Mapping[str, int]) -> Receipt:
        """Shelves those that have arrived whole."""
        whole, receipt = self.inbox.verify(sizes)
        for sha in whole:
            os.chmod(self.inbox.path(sha), 0o444)
            os.rename(self.inbox.path(sha), os.path.join(self.files, sha))
        if whole:
            durable.sync(self.files)
            known = {hashes.stamp(os.path.join(self.files, sha)): sha for sha in whole}
            with self.store.locked(create=False):
                hashes.Hashes(self.store, read_only=False, known=known).save()
        return receipt

    def turn_to(self, model: str | None) -> None:
        """A deploy of another model ends the wish for the last. The caller holds the store's lock."""
        if not (model and os.path.realpath(_folder_of(model)) == os.path.realpath(self._wanted)):
            durable.remove(self._wanted)

    def collect(self, used: Iterable[str]) -> None:
        """Deletes all but the models at these paths. The caller holds the store's lock."""
        if not os.path.isdir(self.files):
            return
        kept = [*map(os.path.realpath, map(_folder_of, used)), os.path.realpath(self._wanted)]
        kept += [os.path.realpath(folder + migrations.WHOLE) for folder in kept]
        needed: set[str] = set()
        for folder in (
            self.store.path(FOLDER, name) for name in os.listdir(self.store.path(FOLDER)) if _ID.fullmatch(name)
        ):
            if os.path.realpath(folder) not in kept:
                shutil.rmtree(folder)
                durable.remove(folder + migrations.WHOLE)
                continue
            links = (os.path.join(inner, name) for inner, __, names in os.walk(folder) for name in names)
            needed.update(os.path.basename(os.path.realpath(link)) for link in links)
        for folder in filter(os.path.isdir, (self.files, self.incoming)):
            for name in set(os.listdir(folder)) - needed:
                os.remove(os.path.join(folder, name))


def _folder_of(model: str) -> str:
    return model if os.path.isdir(model) else os.path.dirname(model)


def _link(targets: Mapping[str, str]) -> None:
    changed = set()
    for path, target in targets.items():
        folder = os.path.dirname(path)
        relative = os.path.relpath(target, folder)
        if not (os.path.islink(path) and os.readlink(path) == relative):
            durable.make_folder(folder)
            durable.remove(path)
            os.symlink(relative, path)
            changed.add(folder)
    for folder in changed:
        durable.sync(folder)
