"""The steps in which the controller has a node pull an image, or sends it the layers."""

from __future__ import annotations

import io
import json
import os
import re
import tarfile
from dataclasses import dataclass
from enum import Enum
from typing import Any, Optional

from .._base import durable, locks, paths
from .._base.errors import MAKE_ROOM, FleetError, given
from .._store import codec
from .._store.parcels import Inbox, Receipt
from .._store.store import Store
from .pulling import FOLDER, TIMEOUT, Depot, Found, Wanted

SPARE = 512 << 20  # what an image leaves to the server that is running
GROWTH = 3  # an engine holds a layer as it came while it unpacks that to about twice the size


class Verb(Enum):
    """Any may be repeated."""

    LOOK = "look"
    PULL = "pull"
    EXPECT = "expect"  # these three are for an image that comes through the controller
    TAKE = "take"
    LOAD = "load"


@dataclass(frozen=True)
class Step:
    verb: Verb
    wanted: Wanted
    parcel: str = ""


@dataclass(frozen=True)
class Standing:
    """A step's answer."""

    engine: str
    architecture: str
    found: Optional[Found] = None
    free: int = 0  # on the engine's disk
    receipt: Optional[Receipt] = None


class Arrival(Depot):
    @property
    def inbox(self) -> Inbox:
        return Inbox(self.store.path(FOLDER), ".part")

    def step(self, verb: Verb, parcel: str, read_only: bool) -> Standing:
        if verb is Verb.TAKE:
            return Standing(self.engine.name, self.architecture, receipt=self._take(parcel))
        if verb is Verb.EXPECT:
            return Standing(self.engine.name, self.architecture, receipt=self._expect())
        if verb is not Verb.LOOK:
            self._attend(self._pull if verb is Verb.PULL else self._load)
        if found := self.find(read_only):
            return Standing(self.engine.name, self.architecture, found)
        if verb is Verb.LOOK:
            self._refuse_unobtainable()
            self._require_room(0)
        return Standing(self.engine.name, self.architecture, free=paths.free(self._engines_folder()))

    def _refuse_unobtainable(self) -> None:
        wanted, name = self.wanted, self.engine.name
        if self.variant and not self.variant.source:
            raise FleetError(
                f"On another node, {wanted.image} is the image {self.variant.id[7:19]}, which this node's {name} "
                "lacks. Nothing was stopped. Load the same image on all nodes, or push it to a registry."
            )
        if not wanted.source:
            raise FleetError(
                f"The node's {name} has no image {wanted.image}, and nothing was stopped. Load it there, or write its "
                "registry into the name."
            )

    def _blob(self, sha: str) -> str:
        return self.store.path(FOLDER, f"{sha}.blob")

    def _expect(self) -> Receipt:
        blobs = [blob for blob in given(self.variant).blobs if not os.path.exists(self._blob(blob.sha))]
        lacking = {blob.sha: self.inbox.arrived(blob.sha, blob.size) for blob in blobs}
        self._require_room(sum(blob.size - lacking[blob.sha] for blob in blobs))
        return Receipt(lacking)

    def _take(self, parcel: str) -> Receipt:
        durable.make_folder(self.store.path(FOLDER))
        with locks.locked(self.store.path(FOLDER), TIMEOUT):
            whole, receipt = self.inbox.verify(self.inbox.unpack(parcel))
            for sha in whole:
                os.rename(self.inbox.path(sha), self._blob(sha))
        return receipt

    def _load(self) -> None:
        """From an archive like that of `save`. Each layer is deleted as it goes in, so the disk holds it once."""
        variant, path = given(self.variant), self.store.path(FOLDER, f"{self._meant_file[:12]}.tar")
        settings, *layers = (blob.sha for blob in variant.blobs)
        listing = json.dumps([{"Config": settings, "RepoTags": [self._tag(variant.id)], "Layers": layers}]).encode()
        before = self._all_ids()
        try:
            with tarfile.open(path, "w") as archive:
                member = tarfile.TarInfo("manifest.json")
                member.size = len(listing)
                archive.addfile(member, io.BytesIO(listing))
                for sha in dict.fromkeys([settings, *layers]):
                    with open(self._blob(sha), "rb") as blob:  # not by its path: a reused inode would pass for a link
                        member = tarfile.TarInfo(sha)
                        member.size = os.fstat(blob.fileno()).st_size
                        archive.addfile(member, blob)
                    os.remove(self._blob(sha))
            self._check("load", self.engine.run("load", "--quiet", "--input", path, timeout=TIMEOUT))
        finally:
            durable.remove(path)
        details = self._details(self._tag(variant.id))
        self._arrived(details, variant.source, is_new=details["Id"] not in before)

    def _engines_folder(self) -> str:
        field = "DockerRootDir" if self.engine.name == "docker" else "Store.GraphRoot"
        return self.engine.output("info", "--format", f"{{{{.{field}}}}}").strip()

    def _require_room(self, sent: int) -> None:
        """For the layers that the engine lacks, and for the bytes that the controller has yet to send."""
        layers = self.variant.blobs[1:] if self.variant else []
        if not layers:
            return
        ids, ours = sorted(self._all_ids()), [layer.unpacked for layer in layers]
        rows = self.engine.run("image", "inspect", "--format", "{{.RootFS.Layers}}", *ids).output if ids else ""
        stacks = (re.findall(r"sha256:\w+", row) for row in rows.splitlines())
        shared = max(
            (count for stack in stacks for count in range(len(stack) + 1) if stack[:count] == ours[:count]), default=0
        )
        engines, own = paths.existing(self._engines_folder()), paths.existing(self.store.folder)
        unpacked = GROWTH * sum(layer.size for layer in layers[shared:])
        is_one_disk = os.stat(engines).st_dev == os.stat(own).st_dev
        for folder, size in [(engines, unpacked + sent)] if is_one_disk else [(engines, unpacked), (own, sent)]:
            free = paths.free(folder)
            if size and size + SPARE > free:
                raise FleetError(
                    f"The disk of {folder} has {free >> 20} MiB free, and the image {self.wanted.image} needs about "
                    f"{(size + SPARE) >> 20} MiB there. Nothing was stopped. {MAKE_ROOM}"
                )


def answer(store: Store, step: Step, login: str | None, read_only: bool) -> dict[str, Any]:
    return dict(codec.encode(Arrival(store, step.wanted, login).step(step.verb, step.parcel, read_only)))
