"""Waits for a server's requests to end. SIGTERM would cut them off."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from .._base import locks, ports
from .._release.record import Server
from . import guard, progress
from .client import Client, NoAnswer

INTERVAL = 0.1
QUIET = 30  # for a server without the guard: seconds to wait for a pause in its traffic, or on an idle connection


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    timeout: float
    hang: float  # without any progress


class _Insider(Client):
    """One that a draining guard lets in."""

    def send(self, request: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        return super().send({**request, "path": f"{request['path']}?{guard.DRAINS_OWN}"}, timeout)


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
    if not tallies:
        yield _Unguarded(Client(server, key), limits).wait()
        return

    def admitted() -> int:
        """A request whose client has gone is nobody's loss."""
        count = sum(int(path.read_bytes() or 0) for path in tallies)
        return count if count and ports.clients(server.port) else 0

    with locks.locked(run_folder, QUIET):
        yield _wait(admitted, _Insider(server, key), limits)


def _wait(count: Callable[[], int], client: Client, limits: Limits, is_over: Callable[[], bool] = bool) -> list[str]:
    watch, began = progress.Watch(client, limits.hang, has_loaded=True), time.monotonic()
    looked, before = began, None
    while left := count():
        now, why = time.monotonic(), None
        if before is not None and left < before:
            watch.answered.set()
        if now - began >= limits.timeout:
            why = f"vllm_drain_timeout is {limits.timeout:g} s"
        elif is_over():
            why = "this server cannot turn new ones away, and they kept coming"
        elif now - looked >= watch.interval:
            looked, hang = now, watch.look()
            why = hang and f"it hung: {hang}"
        if why:
            return [f"The old server's stop cut {left} request{'s' * (left > 1)}, because {why}"]
        before = left
        time.sleep(INTERVAL)
    return []


class _Unguarded:
    """A server that we did not start, or that uvicorn does not run. Only its gauges and its connections tell."""

    def __init__(self, client: Client, limits: Limits) -> None:
        self.client, self.limits = client, limits
        self.first = ports.clients(client.port)  # of those that were open as the drain began, the ones that remain
        self.first_ended = self.last_counted = time.monotonic()

    def wait(self) -> list[str]:
        return _wait(self._count, self.client, self.limits, self._is_over)

    def _is_over(self) -> bool:
        return time.monotonic() - self.first_ended >= QUIET

    def _count(self) -> int:
        connected = ports.clients(self.client.port)
        self.first &= connected
        now = time.monotonic()
        if self.first:
            self.first_ended = now
        if not connected:
            return 0
        counted = self._gauges()
        if counted != 0:
            self.last_counted = now
        elif now - self.last_counted >= QUIET:
            # vLLM counts a request only after its first step, which can be a long prefill. That would hold this up.
            if progress.answers(self.client, min(self.limits.hang, self.limits.timeout)) and self._gauges() == 0:
                return 0
            self.last_counted = time.monotonic()
        return int(counted or len(connected & ports.clients(self.client.port)))

    def _gauges(self) -> float | None:
        try:
            return progress.in_flight(str(self.client.send({"path": "/metrics"}, 2)["body"]))
        except NoAnswer:
            return None
