"""Decode speed and time to first token, from streamed completions. For other tasks, the time of a request."""

from __future__ import annotations

import glob
import math
import statistics
import time
from typing import Any, Iterable, Mapping, NamedTuple

from .._base import processes
from .._base.errors import FleetError
from .._engine import tasks
from .._engine.client import Client

TOKENS, RUNS, MOST_RUNS = 32, 3, 12
LEAST_SECONDS = 0.01  # any quicker answer counts as taking so long, since the difference is noise
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_BODY = {"prompt": "A short history of the bicycle:", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}


class Timing(NamedTuple):
    tokens: int
    first_token: float | None  # seconds. Only a stream shows these two.
    per_token: float | None


def timing(answer: Mapping[str, Any]) -> Timing:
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
