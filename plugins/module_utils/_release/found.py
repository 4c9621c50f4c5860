"""Release zero: the node as we found it, to which a failed first deploy returns."""

from __future__ import annotations

from .._base import digests
from .._patch.base import Base
from .._patch.changes import Changes, base_changes
from .._patch.survey import SERVICE, Survey
from .._service import records
from .._service.records import Deploy, Release, Server, service_of
from .._store import releases
from .._store.records import Managed, RootRecord

LABEL = "as-found"


def is_needed(survey: Survey) -> bool:
    """At first contact, and after the vendor's package has changed under the last good release."""
    last_good = service_of(survey.state)["last_good"]
    return last_good is None or bool(base_changes(survey, releases.load(survey.store, last_good)["roots"]))


def record(changes: Changes, successor: Release, legacy: Server | None) -> None:
    """Make the files as they are the last good release. Only markers are written to the roots."""
    survey, service = changes.survey, service_of(changes.survey.state)
    bases = [*survey.held(), *(survey.base(path, root) for path, root in successor["roots"].items())]
    roots = {base.path: root for base in bases for root in [_as_is(base)] if root["files"]}
    release: Release = {
        **successor,
        "id": "0-" + digests.of_value([roots, legacy])[: releases.ID_LENGTH - 2],
        "roots": roots,
        "blobs": [],
        "kernels": [],
        "server": legacy,
        "imports": [],
        "checks": [],
        "pack_checks": [],
        "forbid_log": [],
        "packs": [],
        "root": None,
    }
    capture = Changes(survey, roots, changes.blobs)
    capture.store_contents()
    releases.save(survey.store, release)
    if service["last_good"] is None:
        service["history"] = [Deploy(label=LABEL, time=0, release=release["id"], undone=False)]
        service["installed"] = legacy
        service["phase"] = records.DRAINING if legacy else records.STOPPED
    service["last_good"] = service["release"] = release["id"]
    capture.commit()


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
