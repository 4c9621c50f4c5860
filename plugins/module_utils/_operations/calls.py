"""The calls that a rollout makes to a node after staging, and what each one does there."""

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Callable, Dict, Iterator, Mapping, Optional

from .._base import state_folder
from .._base.errors import FleetError, given
from .._probe import node
from .._records.service import Intent
from .._slot import holder
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import Store
from .._verify import checks
from .._verify.examination import Examination, Questions
from .._verify.load import Load
from .._verify.snapshot import Patience
from . import acceptance, migration, obstacles, rehearsal, status
from .acceptance import Watch
from .borrowing import Guard, hold
from .rejoin import stage_rejoin
from .removal import Removal, predict, remove
from .revert import Revert, stage_revert
from .rollback import Rollback, stage_rollback
from .switch import Switch, leave, switch


class Verb(Enum):
    STATUS = "status"
    HISTORY = "history"
    LOG = "log"
    LOOK = "look"
    REHEARSE = "rehearse"
    STAGE_ROLLBACK = "stage rollback"
    STAGE_REVERT = "stage revert"
    STAGE_REMOVAL = "stage removal"
    STAGE_REJOIN = "stage rejoin"
    HOLD = "hold"
    LEAVE = "leave"
    SWITCH = "switch"
    EXAMINE = "examine"
    ENDURE = "endure"
    RECHECK = "recheck"
    RECHECKED = "rechecked"
    ACCEPT = "accept"
    SETTLE = "settle"
    REMOVE = "remove"
    CLOSE = "close"


@dataclass(frozen=True)
class Interpreter:
    python: Optional[str]
    env: Dict[str, Any]


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class Rehearse:
    release: str
    first_of_kind: bool
    timeout: float


@dataclass(frozen=True)
class Call:
    """Each verb reads the parts that it needs. Any call may be repeated after a lost connection."""

    verb: Verb
    state_dir: str
    run: Run
    patience: Patience
    interpreter: Optional[Interpreter] = None
    expected: Optional[Address] = None  # where the inventory has the server
    lines: int = 0
    rehearse: Optional[Rehearse] = None
    rollback: Optional[Rollback] = None
    revert: Optional[Revert] = None
    removal: Optional[Removal] = None
    intent: Optional[Intent] = None
    switch: Optional[Switch] = None
    questions: Optional[Questions] = None
    load: Optional[Load] = None
    guard: Optional[Guard] = None
    watch: Optional[Watch] = None
    finished: Optional[str] = None
    has_passed: bool = False


def answer(call: Call, secret_env: Mapping[str, str], check_mode: bool) -> dict[str, Any]:
    store, run, patience = Store(_expanded(call.state_dir)), call.run, call.patience
    state_folder.refuse_foreign(store.folder)
    if call.expected and (slot := Slot(store)).service.release is None:
        obstacles.refuse_other_folder(slot, call.expected.host, call.expected.port)
    if not check_mode and call.verb not in (Verb.STATUS, Verb.HISTORY, Verb.LOG, Verb.LOOK):
        migration.migrate(store, run)
    verbs: dict[Verb, Callable[[], dict[str, Any]]] = {
        Verb.STATUS: lambda: _status(store, call),
        Verb.HISTORY: lambda: codec.encode(status.read(Slot(store), _roots_if_new(store, call), patience)),
        Verb.LOG: lambda: status.log(Slot(store), _roots_if_new(store, call), call.lines, secret_env),
        Verb.LOOK: lambda: {"snapshot": codec.encode(status.look(Slot(store), patience))},
        Verb.REHEARSE: lambda: _rehearse(store, given(call.rehearse)),
        Verb.STAGE_ROLLBACK: lambda: stage_rollback(store, given(call.rollback), secret_env, patience, run, check_mode),
        Verb.STAGE_REVERT: lambda: stage_revert(store, given(call.revert), secret_env, patience, run),
        Verb.STAGE_REMOVAL: lambda: predict(store, _removal(store, call), patience, run, check_mode),
        Verb.STAGE_REJOIN: lambda: stage_rejoin(store, given(call.intent), secret_env, patience, run),
        Verb.HOLD: lambda: hold(store, call.guard, secret_env, patience, run),
        Verb.LEAVE: lambda: leave(store, call.switch, run),
        Verb.SWITCH: lambda: _switch(store, call, secret_env),
        Verb.EXAMINE: lambda: _examine(store, given(call.questions), run, secret_env),
        Verb.ENDURE: lambda: _endure(store, call, secret_env),
        Verb.RECHECK: lambda: _examine(store, given(call.questions), None, secret_env),
        Verb.RECHECKED: lambda: checks.conclude(store, str(given(call.questions).release), call.has_passed),
        Verb.ACCEPT: lambda: acceptance.accept(store, given(call.watch), secret_env, patience, run),
        Verb.SETTLE: lambda: acceptance.settle(store, given(call.watch), secret_env, patience, run),
        Verb.REMOVE: lambda: remove(store, given(call.removal), patience, run),
        Verb.CLOSE: lambda: acceptance.close(store, call.finished, patience, run),
    }
    return verbs[call.verb]()


def _expanded(path: str) -> str:
    """As Ansible does for an option of the type `path`."""
    return os.path.expanduser(os.path.expandvars(path))


def _facts(call: Call) -> dict[str, Any]:
    interpreter = given(call.interpreter)
    return node.observe(interpreter.python and _expanded(interpreter.python), interpreter.env)


def _roots(facts: Mapping[str, Any]) -> list[str]:
    return [root["path"] for root in facts["roots"]["vllm"]]


def _roots_if_new(store: Store, call: Call) -> list[str]:
    """A node whose state is there needs no working interpreter to be rolled back or removed."""
    return _roots(_facts(call)) if Slot(store).service.release is None else []


def _status(store: Store, call: Call) -> dict[str, Any]:
    slot = Slot(store)
    release = slot.kept_release(slot.service.release)
    python = release.server.argv[0] if release and release.locked and release.server else ""
    # Where the environment is gone, the drift says so.
    facts = node.observe(python, given(call.interpreter).env) if os.path.exists(python) else _facts(call)
    return {**codec.encode(status.read(slot, _roots(facts), call.patience)), "node": facts}


def _removal(store: Store, call: Call) -> Removal:
    return replace(given(call.removal), roots=_roots_if_new(store, call))


def _rehearse(store: Store, asked: Rehearse) -> dict[str, Any]:
    return rehearsal.rehearse(store, asked.release, asked.first_of_kind, asked.timeout)


def _switch(store: Store, call: Call, secret_env: Mapping[str, str]) -> dict[str, Any]:
    """Goes on to the first look at the new server, which for a quick one is the only look."""
    asked = replace(given(call.switch), request_timeout=call.patience.request_timeout)
    result = switch(store, asked, secret_env, call.run)
    if call.questions is None:
        return result
    said = {name: result.get(name, []) for name in ("warnings", "run_notes")}
    try:
        found = _examine(store, replace(call.questions, pid=result["pid"]), call.run, secret_env)
    except FleetError as error:
        raise FleetError(str(error), **error.details, run_notes=said["run_notes"]) from error
    return {**result, **found, "warnings": [*said["warnings"], *found["warnings"]]}


def _examine(store: Store, questions: Questions, run: Run | None, secret_env: Mapping[str, str]) -> dict[str, Any]:
    with _examining(store, questions, run, secret_env) as examination:
        return {"findings": codec.encode(examination.run()), "warnings": examination.warnings}


def _endure(store: Store, call: Call, secret_env: Mapping[str, str]) -> dict[str, Any]:
    with _examining(store, given(call.questions), call.run, secret_env) as examination:
        return {"load": examination.endure(given(call.load))}


@contextmanager
def _examining(
    store: Store, questions: Questions, run: Run | None, secret_env: Mapping[str, str]
) -> Iterator[Examination]:
    """What fails in here is the server's fault."""
    with holder.attending(store, run):
        try:
            yield Examination(Slot(store), questions, secret_env)
        except FleetError as error:
            raise FleetError(str(error), unwell=True) from error
