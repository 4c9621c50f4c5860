"""What a node runs, and what it has logged. Takes no lock, so that it also answers while a deploy runs."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Dict, List, Mapping, Optional

from .._base.blanking import Blanker
from .._base.errors import FleetError, refuse
from .._files import markers
from .._files.survey import SERVICE, Survey
from .._model import contents
from .._probe import node
from .._records.calls import Event, Expected
from .._records.phases import Phase
from .._records.service import Act, Deploy, Stop
from .._runtime import runtime
from .._slot import events, history, holder, secrets, staged, stops
from .._slot.slot import Slot
from .._store import releases
from .._supervisor.registry import supervisor_of
from .._supervisor.supervisor import Supervisor
from .._verify import snapshot
from .._verify.examination import log_tail
from .._verify.snapshot import Health, Patience, Snapshot
from . import edits, obstacles, todo
from .todo import Prepared
from .visit import Visit

SENTRY_INTERVAL = 2


@dataclass(frozen=True)
class Status:
    """modules/status_info.py describes the fields."""

    release: Optional[str]
    label: Optional[str]
    phase: Optional[str]
    staged: Optional[str]
    last_good: Optional[str]
    running: bool
    pid: Optional[int]
    health: Health
    held_by: Optional[str]
    packs: List[Dict[str, Any]]
    speed: Optional[Dict[str, float]]
    drift: List[Dict[str, str]]
    history: List[Deploy]
    attempt: Optional[Deploy]
    releases: List[str]
    left_out: List[str] = field(default_factory=list)
    stop: Optional[Stop] = None


@dataclass(frozen=True)
class Reading:
    """The status, and what else a rollback is planned from."""

    status: Status
    snapshot: Snapshot
    commit: Optional[str]
    rollback: Optional[Act]
    clock: float
    newest_time: float
    changed_secrets: float = 0
    facts: Optional[Dict[str, Any]] = None  # the probe's


@dataclass(frozen=True)
class Log:
    text: str
    release: Optional[str]
    heard: List[stops.News]


@dataclass(frozen=True)
class Past:
    events: List[Event]
    heard: List[stops.News]


def describe(visit: Visit, expected: Expected) -> Reading:
    slot = _slot_of(visit, expected)
    release = slot.kept_release(slot.service.release)
    if release and release.image:
        with suppress(FleetError):  # its engine may be down, which the server's health shows
            facts = runtime.observe(expected.python, expected.env, release.image)
            return replace(read(slot, [], visit.patience), facts=facts)
        expected = replace(expected, python=sys.executable, env={})
    python = release.server.argv[0] if release and release.locked and release.server else ""
    # Where the environment is gone, the drift says so.
    facts = _facts(replace(expected, python=python) if os.path.exists(python) else expected)
    return replace(read(slot, _roots(facts), visit.patience), facts=facts)


def read_deploys(visit: Visit, expected: Expected) -> Reading:
    return read(Slot(visit.store), roots_if_new(visit, expected), visit.patience)


def roots_if_new(visit: Visit, expected: Expected) -> list[str]:
    """A node whose state is there needs no working interpreter to be rolled back or removed."""
    return _roots(_facts(expected)) if _slot_of(visit, expected).service.release is None else []


def _slot_of(visit: Visit, expected: Expected) -> Slot:
    slot = Slot(visit.store)
    if slot.service.release is None:
        obstacles.refuse_other_folder(slot, expected.host, expected.port)
    return slot


def _facts(expected: Expected) -> dict[str, Any]:
    return node.observe(expected.python and os.path.expanduser(os.path.expandvars(expected.python)), expected.env)


def _roots(facts: Mapping[str, Any]) -> list[str]:
    return [root["path"] for root in facts["roots"]["vllm"]]


def refuse_other_state(slot: Slot, roots: list[str]) -> None:
    """A state folder that knows nothing may be lost, or mistyped."""
    survey = Survey(slot.store, slot.state, SERVICE)
    lost = (root for root in roots if markers.is_lost(root, slot.store, slot.state))
    refuse("The node's state is lost:", filter(None, map(survey.objection, lost)))
    if slot.service.release is None:
        folders = {root: markers.service_folder(root) for root in roots}
        refuse(
            f"{slot.store.folder} has no service. Correct vllm_state_dir:",
            (
                f"{root} belongs to the state folder {folder}."
                for root, folder in folders.items()
                if folder not in (None, slot.store.folder)
            ),
        )


def look(visit: Visit) -> Snapshot:
    """Before a first deploy, the server may be one that only the staged release knows of."""
    slot = Slot(visit.store)
    by_hand = [] if slot.supervisor else [each.hand_started for each in staged.current(slot) if each.hand_started]
    return snapshot.take(slot, visit.patience, supervisor_of(slot.store, by_hand[0]) if by_hand else None)


def standing(visit: Visit) -> Prepared:
    """With nothing to do, and what tells its place in the fleet."""
    slot = Slot(visit.store)
    models = {}
    for name in releases.stored(slot.store):
        with suppress(FleetError):  # the patch module's, or one that is damaged
            models[name] = slot.release(name).contents.get(contents.MODEL, "")
    model, nothing = models.pop(slot.service.release or "", ""), todo.nothing(slot, snapshot.take(slot, visit.patience))
    place = replace(nothing, latest=slot.latest, newest_time=slot.newest_time)
    return replace(place, model=model, earlier_models=[*models.values()])


def read_events(visit: Visit, expected: Expected) -> Past:
    """Of a deploy that is older than these records, only the time and the label are known."""
    slot, found = Slot(visit.store), events.read(visit.store)
    refuse_other_state(slot, roots_if_new(visit, expected))
    acts = {each.act for each in found}
    older = [
        Event(each.id, "deploy", "", "deployed", each.id, each.label, release=each.release, time=each.time)
        for each in slot.service.history
        if each.time and each.id not in acts
    ]
    return Past([*older, *found][-events.KEPT :], stops.read(slot.store))


def stand_sentry(visit: Visit, seen: Snapshot, seconds: float) -> bool:
    """Returns whether the server is still as it was `seen`: once it is not, or nobody listens for the answer."""
    hasty = replace(visit, patience=replace(visit.patience, request_timeout=2 * SENTRY_INTERVAL))
    listener, deadline = select.poll(), time.monotonic() + seconds
    listener.register(1, 0)  # standard output, for its errors alone
    while (is_same := look(hasty) == seen) and time.monotonic() < deadline:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Ansible deletes our files only if we end by ourselves
        if listener.poll(1000 * SENTRY_INTERVAL):
            break
    return is_same


def read(slot: Slot, roots: list[str], patience: Patience) -> Reading:
    refuse_other_state(slot, roots)
    store, service = slot.store, slot.service
    survey, seen, held = Survey(store, slot.state, SERVICE), snapshot.take(slot, patience), holder.read(store)
    waiting = [*([service.attempt.release] if service.attempt else []), *(e.release.id for e in staged.current(slot))]
    deploys = [*service.history, *history.standing(service.history)]
    labels = [deploy.label for deploy in deploys if deploy.release == service.release]
    drift = [each._asdict() for each in survey.drift()]
    drift += [{"path": base.path, "kind": "upgraded"} for base in survey.held() if base.replaced and not base.drift()]
    release = slot.release(service.release) if service.release else None
    known = {each["path"] for each in drift}
    unmanaged = edits.find(store, survey, release) if release else []
    drift += [each._asdict() for each in unmanaged if each.path not in known]
    packs = release.packs if release else []
    phase = Phase.STOPPED if slot.phase is Phase.KEPT_DOWN else slot.phase
    status = Status(
        release=service.release,
        label=labels[-1] if labels else None,
        phase="interrupted commit" if store.interrupted else phase.value or ("staged" if waiting else None),
        staged=waiting[0] if waiting else None,
        last_good=service.last_good,
        running=seen.health not in (Health.DOWN, Health.NO_SERVER),
        pid=seen.pid,
        health=seen.health,
        held_by=held.run.who if held and held.active else None,
        packs=[{"name": pack.name, "commit": pack.commit} for pack in packs],
        speed=service.speeds.get(service.release or ""),
        drift=drift,
        history=service.history,
        attempt=slot.unfinished,
        releases=releases.stored(store),
        left_out=release.left_out if release else [],
        stop=service.stop,
    )
    return Reading(
        status, seen, slot.state["commit"], service.rollback, time.time(), slot.newest_time, service.changed_secrets
    )


def log(visit: Visit, expected: Expected, lines: int) -> Log:
    slot = Slot(visit.store)
    refuse_other_state(slot, roots_if_new(visit, expected))
    text = log_tail(_last_supervisor(slot), Blanker(visit.secrets, *secrets.known(slot.store)), 0, lines)
    return Log(text, slot.service.release, stops.read(slot.store))


def _last_supervisor(slot: Slot) -> Supervisor:
    """After a failed first deploy nothing is installed, and that is when the log is wanted most."""
    if slot.supervisor:
        return slot.supervisor
    ids = releases.stored(slot.store) if slot.service.release else []
    for release_id in sorted(ids, key=lambda each: -os.path.getmtime(slot.store.path("releases", each + ".json"))):
        server = None if release_id in slot.state["patched"] else slot.release(release_id).server
        if server:
            return supervisor_of(slot.store, server)
    raise FleetError(f"No server was ever started from {slot.store.folder}. Deploy first, or correct vllm_state_dir.")
