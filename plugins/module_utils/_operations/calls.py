"""The operations that a rollout calls after staging. Their annotations say what crosses, so Python 3.8 reads them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Callable, List, Mapping, get_type_hints

from .._base import state_folder
from .._records.calls import Rehearsed
from .._slot import staged
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import Store
from .._verify.snapshot import Patience
from . import acceptance, borrowing, kept, migration, models, rehearsal, removal, revert, status, switch
from .visit import Visit


@dataclass(frozen=True)
class Call:
    operation: str
    arguments: List[Any]
    state_dir: str
    run: Run
    patience: Patience


def rehearse(visit: Visit, release: str, first_of_kind: bool, timeout: float) -> Rehearsed:
    result = rehearsal.rehearse(visit.store, release, first_of_kind, timeout)
    visit.said.warnings += result["warnings"]
    models.read_ahead(staged.load(Slot(visit.store), release).release)
    return codec.decode(Rehearsed, result)


READING: list[Callable[..., object]] = [
    status.describe,
    status.read_deploys,
    status.log,
    status.look,
    status.stand_sentry,
]
OPERATIONS: list[Callable[..., object]] = [
    *READING,
    *(rehearse, kept.stage_rollback, kept.stage_rejoin, revert.stage_revert, removal.stage_removal),
    *(borrowing.hold, switch.leave, switch.switch, removal.remove),
    *(acceptance.examine, acceptance.endure, acceptance.recheck, acceptance.rechecked),
    *(acceptance.accept, acceptance.settle, acceptance.close),
]


def answer(call: Call, secret_env: Mapping[str, str], check_mode: bool) -> dict[str, Any]:
    store = Store(os.path.expanduser(os.path.expandvars(call.state_dir)))  # as Ansible does for a `path`
    state_folder.refuse_foreign(store.folder)
    operation = {each.__name__: each for each in OPERATIONS}[call.operation]
    if not (check_mode or operation in READING):
        migration.migrate(store, call.run)
    kinds = list(get_type_hints(operation).values())[1:]
    visit = Visit(store, call.run, call.patience, secret_env, check_mode)
    return visit.answer(lambda: operation(visit, *map(codec.decode, kinds, call.arguments)))
