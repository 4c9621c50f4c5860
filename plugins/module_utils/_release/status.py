"""What a node runs."""

from __future__ import annotations

from typing import Any

from .._base.errors import refuse
from .._patch import markers
from .._patch.survey import SERVICE, Survey
from .._service.managers import manager_of
from .._service.records import Release, service_of
from .._store import releases
from .._store.store import Store
from . import staged


def refuse_lost_state(survey: Survey, roots: list[str]) -> None:
    lost = (root for root in roots if markers.is_lost(root, survey.store, survey.state))
    refuse("The node's state is lost:", filter(None, map(survey.objection, lost)))


def describe(store: Store, roots: list[str]) -> dict[str, Any]:
    """Takes no lock, so that it also answers while a deploy runs."""
    survey = Survey(store, store.load(), SERVICE)
    refuse_lost_state(survey, roots)
    service, pending = service_of(survey.state), staged.peek(store)
    release: Release | None = releases.load(store, service["release"]) if service["release"] else None
    manager = manager_of(store, service["installed"]) if service["installed"] else None
    main = manager.main() if manager else None
    labels = [deploy["label"] for deploy in service["history"] if deploy["release"] == service["release"]]
    drift = [each._asdict() for each in survey.drift()]
    drift += [{"path": base.path, "kind": "upgraded"} for base in survey.held() if base.replaced and not base.drift()]
    status = {
        "release": service["release"],
        "label": labels[-1] if labels else None,
        "phase": "interrupted commit" if store.interrupted else service["phase"] or ("staged" if pending else None),
        "staged": pending["release"] if pending else None,
        "last_good": service["last_good"],
        "running": bool(manager and manager.is_running()),
        "pid": main.pid if main else None,
        "packs": release["packs"] if release else [],
        "speed": service["speeds"].get(service["release"] or ""),
        "drift": drift,
        "history": service["history"],
        "attempt": service["attempt"],
        "releases": sorted(releases.stored(store)),
    }
    return {"changed": False, "status": status}
