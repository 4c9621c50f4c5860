"""The operations that a rollout calls after staging. Their annotations say what crosses, so Python 3.8 reads them."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any, Callable, List, Mapping, Optional, get_type_hints

from .._records.calls import Event, Rehearsed
from .._slot import events, staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import Store
from .._verify.snapshot import Patience
from . import acceptance, borrowing, kept, migration, models, rehearsal, removal, revert, status, stopping, switch
from .visit import Diary, Visit


@dataclass(frozen=True)
class Call:
    operation: str
    arguments: List[Any]
    run: Run
    patience: Patience
    token: str  # the same when the call is repeated
    event: Optional[Event] = None  # to note as begun, and with its result once the operation has succeeded

    @property
    def reads(self) -> bool:
        return any(each.__name__ == self.operation for each in READING)


def rehearse(visit: Visit, release: str, first_of_kind: bool, timeout: float) -> Rehearsed:
    result, warnings = rehearsal.rehearse(visit.store, release, first_of_kind, timeout)
    visit.said.warnings += warnings
    models.read_ahead(staged.load(Slot(visit.store), release).release)
    return result


def note(visit: Visit, event: Event) -> None:
    try:
        events.note(visit.store, replace(event, time=time.time()))
    except OSError as error:  # a revert must go on with a full disk
        visit.said.warnings.append(f"The node's history lacks this run: {error.strerror}.")


# These leave the service's state as it is.
READING: list[Callable[..., object]] = [
    *(status.describe, status.read_deploys, status.read_events, status.log),
    *(status.look, status.standing, status.stand_sentry, note, stopping.hear),
]
OPERATIONS: list[Callable[..., object]] = [
    *READING,
    *(rehearse, kept.stage_rollback, kept.stage_restart, kept.stage_rejoin, revert.stage_revert),
    *(stopping.stage_stop, stopping.stop, removal.stage_removal, removal.remove),
    *(borrowing.hold, switch.leave, switch.switch),
    *(acceptance.examine, acceptance.endure, acceptance.recheck, acceptance.rechecked),
    *(acceptance.known_answers, acceptance.unlike_reference),
    *(acceptance.accept, acceptance.settle, acceptance.close),
]


def answer(call: Call, state_dir: str, secret_env: Mapping[str, str], check_mode: bool) -> dict[str, Any]:
    store = Store(state_dir)
    operation = {each.__name__: each for each in OPERATIONS}[call.operation]
    if not (check_mode or call.reads):
        migration.migrate(store, call.run)
    kinds = list(get_type_hints(operation).values())[1:]
    visit = Visit(store, call.run, call.patience, secret_env, check_mode, Diary(call.token))

    def work() -> object:
        if call.event:
            note(visit, replace(call.event, result=""))
        result = operation(visit, *map(codec.decode, kinds, call.arguments))
        if call.event and call.event.result:
            note(visit, call.event)
        return result

    return visit.outcome(work)
