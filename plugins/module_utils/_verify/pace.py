"""Holds a new release's speed against the last good one's. The controller judges the limits that a user has set."""

from __future__ import annotations

import math
import os
import time
from typing import Mapping

from .._base.errors import given
from .._engine import progress
from .._engine.client import Client
from .._engine.tasks import Task
from .._records.release import Release
from .._slot.slot import Slot
from . import baseline, speed, verdict

# By default, a release with the same model and flags may not be so many times as slow.
FAR, FAR_IF_DISTURBED = 5, 25
DISTURBED = 0.25  # of the time, in which the server or we have waited for a CPU


class Pace:
    def __init__(self, slot: Slot, release: Release, client: Client, timeout: float, task: Task) -> None:
        self.slot, self.release, self.client, self.timeout, self.task = slot, release, client, timeout, task
        known = slot.service.speeds.get(slot.service.last_good or "", {})
        self.before = known if ("tokens_per_second" in known) == (task is Task.GENERATE) else {}
        self.slowdown: float | None = None
        self.problems: list[str] = []

    def measure(self, least_rate: float | None, max_slowdown: float | None) -> dict[str, float] | None:
        is_compared = bool(self.before) and verdict.is_on_trial(self.slot, self.release)
        is_held = is_compared and max_slowdown is None and self._has_same_model_and_flags()
        longest = FAR * speed.seconds(self.before) if is_held else math.inf
        began, waited = time.monotonic(), self._waits() if is_held else {}
        if self.task is Task.GENERATE:
            share = 0 if max_slowdown is None else 1 - max_slowdown / 100
            floor = max(least_rate or 0, self.before.get("tokens_per_second", 0) * share)
            found = speed.measure(self.client, self.timeout, floor, longest)
        else:
            found = speed.measure_request(self.client, self.task, self.timeout, longest)
        if found and is_compared:
            self.slowdown = speed.slowdown(found, self.before)
            if speed.seconds(found) > longest:
                self._judge(found, began, waited)
        return found

    def _judge(self, found: Mapping[str, float], began: float, waited: Mapping[str, float]) -> None:
        lost = sum(now - waited.get(name, 0) for name, now in self._waits().items()) / (time.monotonic() - began)
        metrics = self.client.send({"path": "/metrics"}, self.timeout)["body"]
        has_clients = (progress.in_flight(str(metrics)) or 0) > 1  # the gauge may still count our own request
        factor = speed.slowdown(found, self.before, has_queue=has_clients)
        if factor >= (FAR_IF_DISTURBED if has_clients or lost > DISTURBED else FAR):
            self.problems.append(
                f"The server is {factor:g} times as slow as the last good release, with the same model and flags: an "
                f"answer takes {speed.seconds(found):.3g} s, and took {speed.seconds(self.before):.3g} s.\n"
                "Look for a slow path in what has changed. If this is meant, deploy with vllm_max_slowdown=100."
            )

    def _waits(self) -> dict[str, float]:
        return speed.waits([os.getpid(), *(each.pid for each in given(self.slot.supervisor).members())])

    def _has_same_model_and_flags(self) -> bool:
        old, server = self.slot.kept_release(self.slot.service.last_good), given(self.release.server)
        if not (old and old.server and (old.server.args == server.args or old.server.argv == server.argv)):
            return False
        now, before = (baseline.numerics_of(self.slot.store, each) for each in (self.release, old))
        return "model" not in now.changes_since(before)
