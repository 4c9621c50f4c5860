"""For vllm_hang_timeout: a process beside the server, which has it restarted when it hangs. The launcher starts it."""

# Part of the launcher, which is a program of its own and no module, so it prints.
# pylint: disable=ansible-bad-function

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Callable

from .._base import processes
from .._base.errors import FleetError, given
from .._base.processes import Process
from .._engine.client import Client
from .._engine.progress import Watch
from .._supervisor.supervisor import Supervisor


class _Watch(Watch):
    """The key may change while the server runs."""

    def __init__(self, supervisor: Supervisor, key: Callable[[], str | None]) -> None:
        super().__init__(Client(supervisor.server, key()), supervisor.server.hang_timeout)
        self.key = key

    def look(self) -> str | None:
        with suppress(FleetError, OSError):
            self.client.key = self.key()
        return super().look()


def start(supervisor: Supervisor, key: Callable[[], str | None]) -> None:
    """Returns in the process that is to become the server."""
    watch = _Watch(supervisor, key)
    if supervisor.serves_here:
        _beside(supervisor, watch)
    else:
        _above(watch)


def _beside(supervisor: Supervisor, watch: Watch) -> None:
    """The server keeps our pid, by which its supervisor knows it."""
    main = given(processes.get(os.getpid()))

    def guard() -> None:
        while _hangs(watch, lambda: processes.get(main.pid) == main):
            supervisor.restart_hung(main)

    processes.fork_apart(guard)


def _above(watch: Watch) -> None:
    """A container's first process cannot be killed from within, so we stay that. The platform restarts us."""
    child = os.fork()
    if child == 0:
        return
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: os.kill(child, number))
    main: Process | None = processes.get(child)
    if main and _hangs(watch, lambda: processes.get(child) == main):
        family = processes.with_descendants([main])
        processes.end(lambda: family, 0)
    status = os.waitpid(child, 0)[1]
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))


def _hangs(watch: Watch, runs: Callable[[], bool]) -> bool:
    """Returns once it does, or has ended."""
    while not processes.wait_until(lambda: not runs(), watch.interval, interval=min(watch.interval, 0.5)):
        why = watch.look()
        if why and runs():
            now = time.strftime("%Y-%m-%d %H:%M:%S")
            print(f"launcher: {now} restarting the server, past vllm_hang_timeout: {why}", flush=True)
            return True
    return False
