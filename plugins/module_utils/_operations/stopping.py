"""An operator's stop: the server is drained, and stays down until a start is verified."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import List

from .._base import durable, ports
from .._base.errors import FleetError
from .._records.calls import Expected
from .._records.phases import Phase
from .._records.service import Stop
from .._slot import staged, stops
from .._verify.snapshot import Health, Snapshot
from . import status, switch
from .todo import Prepared
from .visit import Visit


def stage_stop(visit: Visit, expected: Expected) -> Prepared:
    roots = status.roots_if_new(visit, expected)
    with visit.slot() as slot:
        status.refuse_other_state(slot, roots)
        supervisor = slot.supervisor
        is_by_hand = not supervisor.runs_launcher if supervisor else ports.listeners(expected.host, expected.port)
        if is_by_hand:
            raise FleetError(
                "This server was started by hand, so nothing here can keep it down. Stop it by hand, or deploy first."
            )
        found = status.standing(visit)
        return replace(found, todo=["stop"] * _has_to_stop(found.snapshot))


def stop(visit: Visit, reason: str, drain_timeout: float) -> Snapshot:
    def work() -> Snapshot:
        with visit.slot_after_drain(drain_timeout) as slot:
            visit.take()
            durable.remove(visit.store.path(staged.FILE))  # or a deploy that was staged earlier would start it
            with visit.attending(), switch.drained(visit, slot, drain_timeout):
                slot.keep_down(Stop(visit.run.name, time.time(), reason))
        return status.look(visit)

    return visit.outliving(Snapshot, work)


def hear(visit: Visit, news: List[stops.News]) -> None:
    stops.keep(visit.store, news)


def _has_to_stop(seen: Snapshot) -> bool:
    is_kept_down = seen.phase is Phase.KEPT_DOWN and seen.health is Health.DOWN
    return not (is_kept_down or seen.health is Health.NO_SERVER)
