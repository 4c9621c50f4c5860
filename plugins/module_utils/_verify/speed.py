"""How fast a server is, and whether a new release is far slower. The controller judges the limits that a user sets."""

from __future__ import annotations

import glob
import math
import os
import statistics
import time
from typing import Iterable, Mapping, NamedTuple

from .._base import processes
from .._base.errors import FleetError, given
from .._engine import progress, tasks
from .._engine.client import Answer, Client
from .._engine.tasks import Task
from .._records.release import Release
from .._slot.slot import Slot
from . import baseline, checks

TOKENS, RUNS, MOST_RUNS = 32, 3, 12
LEAST_SECONDS = 0.01  # any quicker answer counts as taking so long, since the difference is noise
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_BODY = {"prompt": "A short history of the bicycle:", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
# By default, a release with the same model and flags may not be so many times as slow.
FAR, FAR_IF_DISTURBED = 5, 25
DISTURBED = 0.25  # of the time, in which the server or we have waited for a CPU


class Timing(NamedTuple):
    tokens: int
    first_token: float | None  # seconds. Only a stream shows these two.
    per_token: float | None


def timing(answer: Answer) -> Timing:
    events = [(when, event) for when, event in zip(answer["times"], answer["events"]) if isinstance(event, dict)]
    times = [when for when, event in events if event.get("choices")]
    parts = [answer["body"], *(event for __, event in events)]
    counts = [(part.get("usage") or {}).get("completion_tokens") or 0 for part in parts if isinstance(part, dict)]
    tokens = max(counts, default=0) or len(times)
    per_token = max(times[-1] - times[0], 1e-3) / (tokens - 1) if len(times) > 1 and tokens > 1 else None
    return Timing(tokens, times[0] if times else None, per_token)


def measure(client: Client, timeout: float, floor: float, longest: float = math.inf) -> dict[str, float] | None:
    """The median of the three best runs. Other work only slows a run, so for up to `timeout` seconds there are more
    of them while the rate is below `floor`, or an answer takes longer than `longest`.

    None for a server that does not take such a request, unless there is a limit to meet.
    """
    rates: list[float] = []
    delays: list[float] = []
    deadline = time.monotonic() + timeout
    found: dict[str, float] = {}
    while _goes_on(len(rates), deadline, bool(found) and (_typical(rates) < floor or seconds(found) > longest)):
        answer = client.send({"path": "/v1/completions", "body": {**_BODY, **STREAM}}, timeout)
        __, first_token, per_token = timing(answer)
        if 400 <= answer["status"] < 500 and not floor and longest == math.inf:
            return None
        if answer["status"] != 200 or first_token is None or per_token is None:
            chunks = len(answer["events"])
            raise FleetError(
                f"A streamed completion got status {answer['status']} and {chunks} chunks: {answer['body']}"
            )
        rates.append(1 / per_token)
        delays.append(first_token)
        delay = statistics.median(sorted(delays)[:RUNS])
        found = {"tokens_per_second": round(_typical(rates), 1), "first_token_seconds": round(delay, 3)}
    return found


def measure_request(client: Client, task: tasks.Task, timeout: float, longest: float) -> dict[str, float]:
    """The same for a server that does not generate."""
    times: list[float] = []
    deadline, typical = time.monotonic() + timeout, 0.0
    while _goes_on(len(times), deadline, typical > longest):
        times.append(client.send(tasks.SMALLEST[task], timeout)["seconds"])
        typical = statistics.median(sorted(times)[:RUNS])
    return {"request_seconds": round(typical, 4)}


def _goes_on(runs: int, deadline: float, is_slow: bool) -> bool:
    return runs < RUNS or (is_slow and runs < MOST_RUNS and time.monotonic() < deadline)


def _typical(rates: list[float]) -> float:
    return statistics.median(sorted(rates)[-RUNS:])


def seconds(speed: Mapping[str, float]) -> float:
    """Of a whole answer. Unlike the rate, that is the same if its tokens arrive in a burst."""
    whole = speed.get("request_seconds", 0) + speed.get("first_token_seconds", 0) + _decoding(speed)
    return max(whole, LEAST_SECONDS)


def _decoding(speed: Mapping[str, float]) -> float:
    return (TOKENS - 1) / max(speed.get("tokens_per_second", math.inf), 0.05)


def slowdown(now: Mapping[str, float], before: Mapping[str, float], has_queue: bool = False) -> float:
    """How many times as slow. The time in a queue is no fault of the release, and only decoding is free of it."""
    factor = seconds(now) / seconds(before)
    return round(min(factor, _decoding(now) / max(_decoding(before), 1e-6)) if has_queue else factor, 1)


def waits(pids: Iterable[int]) -> dict[str, float]:
    """For each of their threads, the seconds in which it could have run, and no CPU was free."""
    found = {}
    for pid in pids:
        for path in glob.glob(f"/proc/{pid}/task/*/schedstat"):
            counts = processes.read(pid, path.split("/", 3)[3]).split()
            found[path] = int(counts[1]) / 1e9 if counts else 0
    return found


class Pace:
    def __init__(self, slot: Slot, release: Release, client: Client, timeout: float, task: Task) -> None:
        self.slot, self.release, self.client, self.timeout, self.task = slot, release, client, timeout, task
        known = slot.service.speeds.get(slot.service.last_good or "", {})
        self.before = known if ("tokens_per_second" in known) == (task is Task.GENERATE) else {}
        self.slowdown: float | None = None
        self.problems: list[str] = []

    def measure(self, least_rate: float | None, max_slowdown: float | None) -> dict[str, float] | None:
        is_start = self.slot.service.stop is not None  # a driver may have changed meanwhile
        is_compared = bool(self.before) and (is_start or checks.is_on_trial(self.slot, self.release))
        is_held = is_compared and max_slowdown is None and self._has_same_model_and_flags()
        longest = FAR * seconds(self.before) if is_held else math.inf
        began, waited = time.monotonic(), self._waits() if is_held else {}
        if self.task is Task.GENERATE:
            share = 0 if max_slowdown is None else 1 - max_slowdown / 100
            floor = max(least_rate or 0, self.before.get("tokens_per_second", 0) * share)
            found = measure(self.client, self.timeout, floor, longest)
        else:
            found = measure_request(self.client, self.task, self.timeout, longest)
        if found and is_compared:
            self.slowdown = slowdown(found, self.before)
            if seconds(found) > longest:
                self._judge(found, began, waited)
        return found

    def _judge(self, found: Mapping[str, float], began: float, waited: Mapping[str, float]) -> None:
        lost = sum(now - waited.get(name, 0) for name, now in self._waits().items()) / (time.monotonic() - began)
        metrics = self.client.send({"path": "/metrics"}, self.timeout)["body"]
        has_clients = (progress.in_flight(str(metrics)) or 0) > 1  # the gauge may still count our own request
        factor = slowdown(found, self.before, has_queue=has_clients)
        if factor >= (FAR_IF_DISTURBED if has_clients or lost > DISTURBED else FAR):
            self.problems.append(
                f"The server is {factor:g} times as slow as the last good release, with the same model and flags: an "
                f"answer takes {seconds(found):.3g} s, and took {seconds(self.before):.3g} s.\n"
                "Look for a slow path in what has changed. If this is meant, deploy with vllm_max_slowdown=100."
            )

    def _waits(self) -> dict[str, float]:
        return waits([os.getpid(), *(each.pid for each in given(self.slot.supervisor).members())])

    def _has_same_model_and_flags(self) -> bool:
        old, server = self.slot.kept_release(self.slot.service.last_good), given(self.release.server)
        if not (old and old.server and (old.server.args == server.args or old.server.argv == server.argv)):
            return False
        now, before = (baseline.numerics_of(self.slot.store, each) for each in (self.release, old))
        return not {"model", "weights"}.intersection(now.changes_since(before))
