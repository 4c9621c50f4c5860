"""While a run tries releases that it will never accept, this takes the node back if the run falls silent."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, replace
from typing import Any, Mapping

from .._base import detached, durable
from .._base.errors import FleetError
from .._records.phases import Phase
from .._records.service import Act, Intent
from .._slot import holder
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store.store import Store
from .._verify.examination import Examination, Questions
from .._verify.snapshot import Patience
from . import acceptance, todo
from .revert import Revert, stage_revert
from .switch import Switch, switch

LOG = ("logs", "guard.log")


@dataclass(frozen=True)
class Guard:
    act: Act
    seconds: float  # without a call
    has_hook: bool  # only a later run can put such a node back in service


def hold(store: Store, asked: Guard | None, todays: Mapping[str, str], patience: Patience, run: Run) -> dict[str, Any]:
    """Take the node. Until the run lets go, staging deletes nothing that another of its releases has built."""
    with Slot.locked(store) as slot:
        if asked is None and not (slot.supervisor and slot.phase is Phase.IN_SERVICE and not slot.service.attempt):
            raise FleetError("This node has no release in service to return to afterwards. Deploy first.")
        holder.take(store, run)
    if asked:
        detached.leave_running(lambda: _guard(store, asked, todays, patience, run))
    return {}


def _guard(store: Store, asked: Guard, todays: Mapping[str, str], patience: Patience, run: Run) -> None:
    if not _falls_silent(store, run, asked.seconds):
        return
    own = replace(run, id=f"{run.id}-guard", who=f"the guard of {run.who}", machine="", replaces=run.id)
    with Slot.locked(store) as slot:
        is_back = slot.service.release == slot.service.last_good and slot.phase is Phase.VERIFIED
        if is_back or not holder.is_held_by(store, run):
            return
        holder.take(store, own)
    try:
        _take_back(store, asked, todays, patience, own)
        ending = "The node is back on the release that it had."
    except (FleetError, OSError) as error:
        ending = f"The node could not return to its release: {error}"
    durable.make_folder(os.path.dirname(store.path(*LOG)), 0o700)
    durable.write(store.path(*LOG), f"{time.ctime()}: the run of {run.who} fell silent. {ending}\n".encode(), 0o600)
    with store.locked(create=False):
        holder.let_go(store, own)


def _falls_silent(store: Store, run: Run, seconds: float) -> bool:
    heard = time.monotonic()
    while holder.is_held_by(store, run):
        try:
            with store.locked(create=False, timeout=0):
                heard = max(heard, time.monotonic() - holder.idle(store))
        except FleetError:  # a call is at work
            heard = time.monotonic()
        if time.monotonic() - heard >= seconds:
            return True
        time.sleep(min(seconds / 4, 1))
    return False


def _take_back(store: Store, asked: Guard, todays: Mapping[str, str], patience: Patience, run: Run) -> None:
    """The release passed its checks before, and here only has to answer."""
    staged = stage_revert(store, Revert(None, asked.act.id), todays, patience, run)
    if not staged["todo"]:
        return
    release = staged["release"]
    switch(store, Switch(release, asked.act, Intent.REVERT, restarts=todo.START in staged["todo"]), todays, run)
    questions = Questions(release, None, None, patience.ready_timeout, patience.request_timeout)
    examination, deadline = Examination(Slot(store), questions, todays), time.monotonic() + patience.ready_timeout
    with holder.attending(store, run):
        while not (found := examination.run()).ready:
            if time.monotonic() > deadline:
                raise FleetError(f"Its server was not ready within vllm_ready_timeout.\n{found.log}")
    conclude = acceptance.accept if asked.has_hook else acceptance.settle
    conclude(store, acceptance.Watch(release, found.pid, found.start), todays, patience, run)
