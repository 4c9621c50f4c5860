"""Release zero: the node as we found it, to which a failed first deploy reverts."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from .._base import digests
from .._engine.client import Client, NoAnswer
from .._files.base import Base
from .._files.changes import Changes, base_changes
from .._files.survey import SERVICE, Survey
from .._records.release import Release, Server
from .._slot.slot import Slot
from .._store import codec, releases
from .._store.records import Managed, RootRecord

PREFIX = "0-"


def is_as_found(slot: Slot) -> bool:
    """Whether no server of ours is installed or committed, so that the user's own may be running."""
    ours = slot.supervisor is not None and slot.supervisor.runs_launcher
    return not ours and (slot.service.release or PREFIX).startswith(PREFIX)


def is_needed(slot: Slot, survey: Survey, hand_started: Server | None) -> bool:
    """At first contact, when the user corrects their commands, and when the vendor's package has changed."""
    if slot.service.last_good is None or hand_started:
        return True
    last_good = slot.kept_release(slot.service.last_good)
    return bool(last_good and base_changes(survey, last_good.roots))


def asks_for_key(server: Server) -> bool | None:
    """None if it does not answer."""
    with suppress(NoAnswer):
        return Client(server).send({"path": "/v1/models"}, 10)["status"] in (401, 403)
    return None


def record(slot: Slot, changes: Changes, successor: Release, hand_started: Server | None) -> None:
    """Make the files as they are the last good release. Only markers are written to the roots."""
    survey = changes.survey
    bases = [*survey.held(), *(survey.base(path, root) for path, root in successor.roots.items())]
    roots = {base.path: root for base in bases for root in [_as_is(base)] if root["files"]}
    zero = replace(
        successor,
        id=PREFIX + digests.of_value([roots, codec.encode(hand_started)])[: releases.ID_LENGTH - len(PREFIX)],
        roots=roots,
        blobs=[],
        kernels=[],
        server=hand_started,
        imports=[],
        checks=[],
        pack_checks=[],
        forbid_log=[],
        require_log=[],
        allow_log=[],
        packs=[],
        locked={},
        contents={},
        root=None,
        was_open=hand_started is not None and asks_for_key(hand_started) is False,
    )
    capture = Changes(survey, roots, changes.blobs)
    capture.store_contents()
    releases.save(slot.store, zero)
    slot.find(zero, slot.service.last_good is None or hand_started is not None, capture.commit)


def _as_is(base: Base) -> RootRecord:
    pairs = ((path, Managed(original=base.original(path), current=base.live(path))) for path in base.record["files"])
    return {
        **base.record,
        "owner": SERVICE,
        "base_version": base.base_version,
        "version": base.live_version,
        "files": {path: file for path, file in pairs if file["original"] != file["current"]},
        "folders": {},
    }
