"""The release that a deploy's request comes to on this node, under the id that the node knows it by."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, NamedTuple

from .._model.hashes import Hashes
from .._release import ranks
from .._release.assembly import Assembly, assemble
from .._release.request import Request
from .._store.store import Store
from . import models
from .slot import Slot


class Assembled(NamedTuple):
    slot: Slot
    assembly: Assembly
    hashes: Hashes  # yet to be saved


@contextmanager
def assembled(request: Request, read_only: bool) -> Iterator[Assembled]:
    """Holds the store's lock."""
    as_cpu = _as_cpu(request)
    if as_cpu:
        with _assembled(as_cpu, read_only) as found:
            if found.assembly.release.id == found.slot.service.release:
                yield found
                return
    with _assembled(request, read_only) as found:
        yield found


@contextmanager
def _assembled(request: Request, read_only: bool) -> Iterator[Assembled]:
    with assemble(request, read_only) as assembly:
        slot = Slot(assembly.session.survey.store, assembly.session.survey.state)
        hashes = Hashes(slot.store, read_only, request.model_hashes)
        release = models.identified(slot, assembly.release, hashes)
        if request.server and request.server.rank:
            release = ranks.joined(release, request.server.rank.parts, slot.kept_release(slot.service.release))
        yield Assembled(slot, assembly._replace(release=release), hashes)


def _as_cpu(request: Request) -> Request | None:
    """The collection's first release took an AMD node for a CPU. That alone must not restart its server."""
    if request.node["platform"] != "amd" or any("cpu" not in (pack["platforms"] or ["cpu"]) for pack in request.packs):
        return None
    slot = Slot(Store(request.state_dir))
    committed = slot.kept_release(slot.service.release)
    is_old = committed and committed.platform == "cpu"
    return replace(request, node={**request.node, "platform": "cpu", "gpu_groups": []}) if is_old else None
