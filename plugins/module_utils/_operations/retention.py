"""Deletes the releases, contents, kernels, views, environments and models that a node no longer needs."""

from __future__ import annotations

from .._files import views
from .._files.survey import SERVICE
from .._model.shelf import Shelf
from .._records.image import Image
from .._runtime import environments, images, pulling
from .._slot import staged
from .._slot.slot import Slot
from .._store import codec, releases
from .._verify import baseline
from .assembly import kernel_cache


def collect(slot: Slot, count: int) -> None:
    entries = staged.current(slot)
    waiting = [each.release for each in entries]
    contents = [name for each in waiting for name in (*releases.contents(each.roots), *each.blobs)]
    contents += [name for each in entries for name in releases.contents(each.adopted)]
    keep = slot.records_to_keep(count).union(each.id for each in waiting)
    kept = releases.collect(slot.store, slot.state, SERVICE, keep, contents)
    keys = [*(each.kernels for each in kept), *(each.kernels for each in waiting)]
    baseline.collect(slot.store, releases.stored(slot.store))
    kernel_cache(slot.store).collect({key for each in keys for key in each})
    roots = [*(each.roots for each in kept), *(each.roots for each in waiting)]
    views.collect(slot.store, roots)
    environments.collect(slot.store, (path for each in roots for path in each))
    stored = (each.server and each.server.get("image") for each in kept)
    used = [codec.decode(Image, each) for each in stored if each]
    used += filter(None, (each.request.image if each.request else each.release.image for each in entries))
    images.collect(slot.store, used)
    pulling.collect(slot.store, {image.id for image in used})
    models = [
        *(each.server and each.server["model"] for each in kept),
        *(each.server and each.server.model for each in waiting),
    ]
    Shelf(slot.store).collect(map(str, filter(None, models)))
