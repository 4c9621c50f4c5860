"""The release that a deploy's request comes to on this node, under the id that the node knows it by."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, NamedTuple

from .._model.hashes import Hashes
from .._model.shelf import Shelf
from .._records.release import Release
from .._records.request import Request
from .._slot.slot import Slot
from .._store.store import Store
from . import models, ranks
from .assembly import Assembly, assemble


class Assembled(NamedTuple):
    slot: Slot
    assembly: Assembly
    hashes: Hashes  # yet to be saved


@contextmanager
def assembled(request: Request, read_only: bool) -> Iterator[Assembled]:
    """Holds the store's lock."""
    slot = Slot(Store(request.state_dir))
    committed = slot.kept_release(slot.service.release)
    as_before = _on_narrow_copy(_as_cpu(request, committed), committed, slot.store) if committed else request
    if committed and as_before != request:
        with _assembled(as_before, read_only) as found:
            if models.own_id(found.assembly.release) == models.own_id(committed):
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


def _as_cpu(request: Request, committed: Release) -> Request:
    """The collection's first release took an AMD node for a CPU. That alone must not restart its server."""
    is_old = (request.node["platform"], committed.platform) == ("amd", "cpu")
    if not is_old or any("cpu" not in (pack["platforms"] or ["cpu"]) for pack in request.packs):
        return request
    return replace(request, node={**request.node, "platform": "cpu", "gpu_groups": []})


def _on_narrow_copy(request: Request, committed: Release, store: Store) -> Request:
    """Nor must it that the collection once brought only the core of a model. The next release gets all of it."""
    asked, served = request.server, committed.server and committed.server.model
    if request.force or not (asked and asked.model and served and Shelf(store).stands_for(served, asked.model)):
        return request
    return replace(request, server=replace(asked, model=served))
