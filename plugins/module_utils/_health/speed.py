"""Decode speed and time to first token, from streamed completions."""

from __future__ import annotations

import glob
import statistics
import time
from typing import Any, Iterable, Mapping, NamedTuple

from .._base import processes
from .._base.errors import FleetError
from .._base.processes import Process
from .._engine.client import Client

TOKENS, RUNS, MOST_RUNS = 32, 3, 12
# By default, a release with the same model and flags may not be so many times as slow as the last good one.
FAR, FAR_IF_DISTURBED = 5, 25
DISTURBED = 0.25  # of the time, which the server's threads have spent waiting for a CPU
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


def measure(client: Client, timeout: float, floor: float) -> dict[str, float] | None:
    """The median of the three best runs. Other work only slows a run, so one below `floor` gets more of them,
    for up to `timeout` seconds.

    None for a server that does not take such a request, unless there is a floor to meet.
    """
    rates: list[float] = []
    delays: list[float] = []
    deadline = time.monotonic() + timeout
    while len(rates) < RUNS or (_typical(rates) < floor and len(rates) < MOST_RUNS and time.monotonic() < deadline):
        answer = client.send({"path": "/v1/completions", "body": {**_BODY, **STREAM}}, timeout)
        __, first_token, per_token = timing(answer)
        if 400 <= answer["status"] < 500 and not floor:
            return None
        if answer["status"] != 200 or first_token is None or per_token is None:
            chunks = len(answer["events"])
            raise FleetError(
                f"A streamed completion got status {answer['status']} and {chunks} chunks: {answer['body']}"
            )
        rates.append(1 / per_token)
        delays.append(first_token)
    return {"tokens_per_second": round(_typical(rates), 1), "first_token_seconds": round(statistics.median(delays), 3)}


def _typical(rates: list[float]) -> float:
    return statistics.median(sorted(rates)[-RUNS:])


def slowdown(now: Mapping[str, float], before: Mapping[str, float]) -> float:
    """How many times as slow. Tokens that arrive in a burst look fast, so the whole answer must be as much slower."""
    each = [(TOKENS - 1) / max(speed["tokens_per_second"], 0.05) for speed in (now, before)]
    whole = [decoding + speed["first_token_seconds"] for decoding, speed in zip(each, (now, before))]
    return round(min(each[0] / each[1], whole[0] / whole[1]), 1)


def waits(members: Iterable[Process]) -> dict[str, float]:
    """For each of their threads, the seconds in which it could have run, and no CPU was free."""
    found = {}
    for process in members:
        for path in glob.glob(f"/proc/{process.pid}/task/*/schedstat"):
            counts = processes.read(process.pid, path.split("/", 3)[3]).split()
            found[path] = int(counts[1]) / 1e9 if counts else 0
    return found
