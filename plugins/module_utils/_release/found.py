"""Release zero: the node as we found it, to which a failed first deploy returns."""

from __future__ import annotations

from .._base import digests
from .._patch.base import Base
from .._patch.changes import Changes, base_changes
from .._patch.survey import SERVICE, Survey
from .._service import records
from .._service.records import Deploy, Release, Server, Service, service_of
from .._store import releases
from .._store.records import Managed, RootRecord

LABEL, PREFIX = "as-found", "0-"


def is_as_found(service: Service) -> bool:
    """Whether no server of ours is installed or committed, so that the user's own may be running."""
    ours = service["installed"] is not None and service["installed"]["manager"] != "legacy"
    return not ours and (service["release"] is None or service["release"].startswith(PREFIX))


def is_needed(survey: Survey, legacy: Server | None) -> bool:
    """At first contact, when the user corrects their commands, and when the vendor's package has changed."""
    last_good = service_of(survey.state)["last_good"]
    if last_good is None or legacy:
        return True
    return bool(base_changes(survey, releases.load(survey.store, last_good)["roots"]))


def record(changes: Changes, successor: Release, legacy: Server | None) -> None:
    """Make the files as they are the last good release. Only markers are written to the roots."""
    survey, service = changes.survey, service_of(changes.survey.state)
    bases = [*survey.held(), *(survey.base(path, root) for path, root in successor["roots"].items())]
    roots = {base.path: root for base in bases for root in [_as_is(base)] if root["files"]}
    release: Release = {
        **successor,
        "id": PREFIX + digests.of_value([roots, legacy])[: releases.ID_LENGTH - len(PREFIX)],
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
    if service["last_good"] is None or legacy:
        later = [deploy for deploy in service["history"] if deploy["time"]]
        service["history"] = [Deploy(label=LABEL, time=0, release=release["id"], undone=False), *later]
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
