"""While a run tries releases that it will never accept, this takes the node back if the run falls silent."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Optional

from .._base import detached, durable
from .._base.errors import FleetError
from .._records.calls import Guard, Revert, Switch, Watch
from .._records.phases import Phase
from .._records.service import Intent
from .._slot import holder
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store.store import Store
from .._verify.examination import Questions
from . import acceptance, todo
from .revert import stage_revert
from .switch import switch
from .visit import Visit

LOG = ("logs", "guard.log")


def hold(visit: Visit, asked: Optional[Guard]) -> None:
    """Take the node. Until the run lets go, staging deletes nothing that another of its releases has built."""
    with Slot.locked(visit.store) as slot:
        if slot.service.stop:
            raise FleetError(f"{slot.service.stop.who} has stopped this server. Run the start playbook first.")
        if asked is None and not (slot.supervisor and slot.phase is Phase.IN_SERVICE and not slot.service.attempt):
            raise FleetError("This node has no release in service to return to afterwards. Deploy first.")
        visit.take()
    if asked:
        detached.leave_running(lambda: _guard(visit, asked))


def _guard(visit: Visit, asked: Guard) -> None:
    store, run = visit.store, visit.run
    if not _falls_silent(store, run, asked.seconds):
        return
    own = replace(run, id=f"{run.id}-guard", who=f"the guard of {run.who}", machine="", replaces=run.id)
    with Slot.locked(store) as slot:
        is_back = slot.service.release == slot.service.last_good and slot.phase is Phase.VERIFIED
        if is_back or not holder.is_held_by(store, run):
            return
        holder.take(store, own)
    try:
        _take_back(replace(visit, run=own), asked)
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


def _take_back(visit: Visit, asked: Guard) -> None:
    """The release passed its checks before, and here only has to answer."""
    prepared, patience = stage_revert(visit, Revert(None, asked.act.id)), visit.patience
    if not prepared.todo:
        return
    switch(visit, Switch(str(prepared.release), asked.act, Intent.REVERT, restarts=todo.START in prepared.todo), None)
    questions = Questions(prepared.release, None, None, patience.ready_timeout, patience.request_timeout)
    deadline = time.monotonic() + patience.ready_timeout
    while not (found := acceptance.examine(visit, questions)).ready:
        if time.monotonic() > deadline:
            raise FleetError(f"Its server was not ready within vllm_ready_timeout.\n{found.log}")
        questions = replace(questions, pid=found.pid)
    conclude = acceptance.accept if asked.has_hook else acceptance.settle
    conclude(visit, Watch(found.release, found.pid, found.start))
