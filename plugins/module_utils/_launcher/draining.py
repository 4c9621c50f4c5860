"""Waits for a server's requests to end. SIGTERM would cut them off."""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterable, Iterator

from .._base import locks, ports
from .._engine import progress
from .._engine.client import Client, NoAnswer
from .._records.release import Server
from .._supervisor import hand_started
from . import guard

INTERVAL = 0.1
QUIET = 30  # for a server without the guard: seconds to wait for a pause in its traffic, or on an idle connection


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    timeout: float
    hang: float  # without any progress
    tell: Callable[[int], object] = int  # hears how many requests are left


def is_under_way(run_folder: str) -> bool:
    with suppress(FileNotFoundError, PermissionError):
        folder = os.open(run_folder, os.O_RDONLY)
        try:
            return guard.is_draining(folder)
        finally:
            os.close(folder)
    return False


@contextmanager
def drained(
    server: Server, key: str | None, run_folder: str, pids: Iterable[int], limits: Limits
) -> Iterator[list[str]]:
    """Stop the server within this. Yields a sentence for the report, if that will cut requests.

    A server that cannot be drained is still replaced: that may be the cure.
    """
    tallies = [path for pid in pids if (path := Path(run_folder, f"{pid}.{guard.REQUESTS}")).exists()]
    if tallies:
        with locks.locked(run_folder, QUIET):
            yield _Guarded(server, Client(server, key, f"?{guard.DRAINS_OWN}"), limits, tallies).wait()
    else:
        yield _Unguarded(server, Client(server, key), limits).wait()


class _Drain(ABC):
    def __init__(self, server: Server, client: Client, limits: Limits) -> None:
        self.client, self.limits = client, limits
        self.watch = progress.Watch(client, limits.hang, has_loaded=True)
        most = str(server.args.get("max-num-seqs"))
        self.batch = int(most) if most.isdecimal() else math.inf

    @abstractmethod
    def count(self) -> int:
        """The requests that a stop would cut now."""

    def is_endless(self) -> bool:
        return False

    def wait(self) -> list[str]:
        looked = began = time.monotonic()
        before = 0
        while left := self.count():
            now, why = time.monotonic(), None
            # Without counters, a question that waits behind a full batch shows nothing.
            if left < before or (left >= self.batch and not self.watch.counted):
                self.watch.answered.set()
            if now - began >= self.limits.timeout:
                why = f"vllm_drain_timeout is {self.limits.timeout:g} s"
            elif self.is_endless():
                why = "this server cannot turn new ones away, and they kept coming"
            elif now - looked >= self.watch.interval:
                self.watch.since = self.watch.since or now  # it cannot see the connections within a container
                looked, hang = now, self.watch.look()
                why = hang and f"it hung: {hang}"
            if why:
                return [f"The old server's stop cut {left} request{'s' * (left > 1)}, because {why}"]
            self.limits.tell(left)
            before = left
            time.sleep(INTERVAL)
        return []


class _Guarded(_Drain):
    def __init__(self, server: Server, client: Client, limits: Limits, tallies: list[Path]) -> None:
        super().__init__(server, client, limits)
        self.tallies, self.pieces = tallies, 0

    def count(self) -> int:
        rows = [path.read_bytes().split() or [b"0", b"0"] for path in self.tallies]
        requests, pieces = (sum(map(int, column)) for column in zip(*rows))
        if pieces != self.pieces:
            self.pieces = pieces
            self.watch.answered.set()
        return requests if requests and ports.clients(self.client.port) else 0  # one whose client has gone is no loss


class _Unguarded(_Drain):
    """A server that we did not start, or that uvicorn does not run. Only its metrics and its connections tell.

    vLLM counts a request only after its first step, which can be a long prefill. So gauges at 0 prove that it is idle
    only once the engine has been seen to move.
    """

    def __init__(self, server: Server, client: Client, limits: Limits) -> None:
        super().__init__(server, client, limits)
        self.end = hand_started.behind(server) or (client.port, None)
        self.first = ports.clients(*self.end)  # of those that were open as the drain began, the ones that remain
        self.first_ended = self.asked = time.monotonic()
        self.states: set[object] = set()

    def is_endless(self) -> bool:
        return time.monotonic() - self.first_ended >= QUIET

    def count(self) -> int:
        connected = ports.clients(*self.end)
        self.first &= connected
        if self.first:
            self.first_ended = time.monotonic()
        if not connected:
            return 0
        counted = self._gauges()
        if counted == 0 and len(self.states) > 1:
            return 0
        if counted == 0 and time.monotonic() - self.asked >= QUIET:
            if progress.answers(self.client, min(self.limits.hang, self.limits.timeout)) and self._gauges() == 0:
                return 0
            self.asked = time.monotonic()
        return int(counted or len(connected & ports.clients(*self.end)))

    def _gauges(self) -> float | None:
        try:
            metrics = str(self.client.send({"path": "/metrics"}, 2)["body"])
        except NoAnswer:
            return None
        counted = progress.in_flight(metrics)
        if len(self.states) < 2:
            self.states.add((counted, *progress.COUNTERS.findall(metrics)))
        return counted
