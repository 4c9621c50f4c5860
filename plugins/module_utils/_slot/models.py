"""Makes the model's content a part of a release, and tells whether it is still there."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from .._base import digests
from .._base.errors import Damaged, FleetError
from .._model import contents, view
from .._model.hashes import Hashes
from .._model.identity import model_id
from .._release.record import Release
from .._store import releases
from .._supervisor.registry import serves
from .slot import Slot

READ_AT_ONCE = 64 << 20  # bytes. More is read in a call of its own, which holds no lock.


class Unhashed(FleetError):
    """The action plugin answers this by having one node read them, and calling again with their hashes."""

    def __init__(self, files: dict[str, str], size: int) -> None:
        message = "The model's files have changed during this run. Wait until they are complete, then run again."
        super().__init__(message, unhashed=files, unhashed_bytes=size)


def _parts(release: Release) -> contents.Parts:
    server = release.server
    return contents.parts(server.model, server.args, release.root) if server and serves(server) else {}


def _digested(release: Release, hashes: Hashes, patiently: bool = False) -> dict[str, str]:
    parts = _parts(release)
    unknown = hashes.unknown(contents.paths(parts))
    size = contents.size(unknown.values())
    if size > READ_AT_ONCE and not patiently:
        raise Unhashed(unknown, size)
    return contents.digested(parts, hashes)


def identified(slot: Slot, release: Release, hashes: Hashes) -> Release:
    """`release` with its model's content, and an id that hashes it.

    A release from before content counted keeps its id, so that an upgrade restarts nothing. The one in service is taken
    to have the content that is there now, and its record says so from then on.
    """
    release = replace(release, contents=_digested(release, hashes))
    earlier = None
    with suppress(Damaged):  # an unused record is dropped later, and the one in service is named
        earlier = slot.kept_release(release.id)
    is_trusted = earlier and not earlier.contents and release.id == slot.service.release
    if not release.contents or is_trusted or (earlier and earlier.contents == release.contents):
        return release
    return replace(release, id=digests.of_value([release.id, release.contents])[: releases.ID_LENGTH])


def complete_record(slot: Slot, new: Release) -> None:
    """If the release in service is from before content counted, and has the same files as `new`."""
    old = slot.kept_release(slot.service.release)
    if old and new.contents and not old.contents and _parts(old) == _parts(new) and not _has_other_shape(old):
        slot.describe_anew(old.id, releases.save(slot.store, replace(old, contents=new.contents)))


def _has_other_shape(release: Release) -> bool:
    return bool(release.server and release.server.model_id not in (None, model_id(release.server.model)))


def has_other_model(release: Release, hashes: Hashes, patiently: bool = True) -> bool:
    if _has_other_shape(release) or view.has_other_originals(release):
        return True
    is_other = bool(release.contents) and _digested(release, hashes, patiently) != release.contents
    hashes.save()
    return is_other


def reverts_to_other_model(slot: Slot, release: Release) -> bool:
    """The node may be down and its disk full, so large files that have been written count as changed, unread."""
    try:
        return has_other_model(release, Hashes(slot.store, read_only=True), patiently=False)
    except (FleetError, OSError):
        return True
