"""Makes the ranks of a replica start together, and restart together. The launcher uses it.

vLLM cannot take a rank back, and an idle one does not notice that another has gone. So each keeps a connection to
the head, on which the kernel's keepalives tell of a dead machine. Only a greeting and its answer are ever sent.
"""

# Part of the launcher, which is a program of its own and no module, so it prints.
# pylint: disable=ansible-bad-function

from __future__ import annotations

import os
import select
import socket
import time
from contextlib import suppress

from .._base import digests, ports, processes
from .._base.errors import given
from .._base.processes import Process
from .._records.release import Rank
from .._store.store import Store
from .._supervisor.supervisor import Supervisor

GO, OTHER_RELEASE = b"g", b"r"
KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 5}  # 30 s of silence
PATIENCE, RETRY = 3, 0.5
NOTE = ("home", "restarted")
MIXED = "has another release of the replica. Deploy again."


def tie(supervisor: Supervisor, rank: Rank) -> None:
    """Returns once every rank is there, in the process that is to become the server."""
    lines = _Head(rank).gather() if rank.number == 0 else {_join(rank): 0}
    main = given(processes.get(os.getpid()))

    def hold() -> None:
        while processes.get(main.pid) == main:
            for line in select.select(list(lines), [], [], RETRY)[0]:
                if processes.get(main.pid) == main:
                    _restart(
                        supervisor,
                        main,
                        f"{rank.hosts[lines[line]]}, rank {lines[line]} of its replica, has gone",
                        lines,
                    )
                return

    processes.fork_apart(hold)


def is_waiting(store: Store, main: Process) -> bool:
    """Whether that process is still the launcher."""
    return os.fsencode(store.path("launcher")) in processes.read(main.pid, "cmdline").split(b"\0")


def why_restarted(store: Store, pid: int | None) -> str | None:
    """If the tether has ended that process."""
    with suppress(OSError), open(store.path(*NOTE), encoding="utf-8", errors="replace") as stream:
        ended, __, why = stream.readline(500).partition(" ")
        return why if ended == str(pid) else None
    return None


def _restart(supervisor: Supervisor, main: Process, why: str, lines: dict[socket.socket, int]) -> None:
    _say(f"restarting, because {why}")
    with suppress(OSError):  # the log has it too. We may be root, and the folder is the server's.
        path = supervisor.store.path(*NOTE)
        with suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "x", encoding="utf-8") as stream:
            stream.write(f"{main.pid} {why}")
    for line in lines:
        line.close()
    supervisor.restart_hung(main)


def _say(text: str) -> None:
    print(f"launcher: {text}", flush=True)


def _greeting(rank: Rank, number: int) -> bytes:
    return f"{number:04} {digests.of_value(rank.parts)}".encode()


def _keep_alive(line: socket.socket) -> None:
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEPALIVE.items():
        line.setsockopt(socket.IPPROTO_TCP, option, value)


def _join(rank: Rank) -> socket.socket:
    said = None
    while True:
        try:
            with socket.create_connection((rank.head, rank.tether_port), PATIENCE) as line:
                _keep_alive(line)
                line.sendall(_greeting(rank, rank.number))
                line.settimeout(None)
                answer = line.recv(1)
                if answer == GO:
                    return line.dup()
            state = f"it {MIXED}" if answer == OTHER_RELEASE else "it has closed the connection."
        except OSError as error:
            state = f"{error.strerror or error}."
        if state != said:
            _say(f"waiting for the head, {rank.hosts[0]}, at {rank.head} port {rank.tether_port}: {state}")
        said = state
        time.sleep(RETRY)


class _Head:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.lines: dict[int, socket.socket] = {}
        self.mixed: set[int] = set()

    def gather(self) -> dict[socket.socket, int]:
        rank, said = self.rank, None
        ports.wait_until_free(rank.head, rank.tether_port, reuse=True)
        with socket.create_server((rank.head, rank.tether_port)) as door:
            while missing := [number for number in range(1, len(rank.hosts)) if number not in self.lines]:
                state = ", ".join(rank.hosts[number] for number in missing) + "."
                state += "".join(f" {rank.hosts[number]} {MIXED}" for number in missing if number in self.mixed)
                if state != said:
                    _say(f"waiting for {state}")
                said = state
                ready = select.select([door, *self.lines.values()], [], [])[0]
                self.lines = {
                    number: line for number, line in self.lines.items() if line not in ready
                }  # those have gone
                if door in ready:
                    self._admit(door)
        for line in self.lines.values():
            with suppress(OSError):  # holding the line finds that it is dead
                line.sendall(GO)
        return {line: number for number, line in self.lines.items()}

    def _admit(self, door: socket.socket) -> None:
        """Whoever does not greet as a rank is dropped."""
        with suppress(OSError, ValueError), door.accept()[0] as line:
            line.settimeout(PATIENCE)
            with line.makefile("rb") as stream:
                greeting = stream.read(len(_greeting(self.rank, 0)))
            number = int(greeting[:4])
            if 0 < number < len(self.rank.hosts) and greeting == _greeting(self.rank, number):
                _keep_alive(line)
                self.lines[number] = line.dup()
                self.mixed.discard(number)
            else:
                self.mixed.add(number)
                line.sendall(OTHER_RELEASE)
