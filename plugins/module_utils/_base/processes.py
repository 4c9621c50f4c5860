"""Processes, as /proc shows them."""

from __future__ import annotations

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterable, Iterator, NamedTuple, TypeVar

from .errors import FleetError

KILL_TIMEOUT = 30
_T = TypeVar("_T")


class Process(NamedTuple):
    pid: int
    session: int
    start: int  # in clock ticks since boot. With the pid, it tells a process from a later one.


def _look(pid: int, look: Callable[[], _T], nothing: _T) -> _T:
    """`nothing` if the process is gone, or not ours to see."""
    try:
        try:
            return look()
        except PermissionError:
            # Root in a container lacks CAP_SYS_PTRACE, and sees into a process only as its owner.
            with _as_owner(pid):
                return look()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return nothing


@contextmanager
def _as_owner(pid: int) -> Iterator[None]:
    owner, uid, gid = os.stat(f"/proc/{pid}"), os.geteuid(), os.getegid()
    try:
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)
        yield
    finally:
        os.seteuid(uid)
        os.setegid(gid)


def read(pid: int, name: str) -> bytes:
    return _look(pid, Path(f"/proc/{pid}/{name}").read_bytes, b"")


def sockets(pid: int) -> set[str]:
    """The inodes of a process's sockets."""

    def look() -> set[str]:
        links = []
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                links.append(os.readlink(f"/proc/{pid}/fd/{name}"))
        return {link[len("socket:[") : -1] for link in links if link.startswith("socket:[")}

    return _look(pid, look, set())


def with_descendants(parents: Iterable[Process]) -> list[Process]:
    children: dict[bytes, list[Process]] = {}
    for process in every():
        for parent in read(process.pid, "stat").rpartition(b")")[2].split()[1:2]:
            children.setdefault(parent, []).append(process)
    family = list(parents)
    for process in family:
        family += children.pop(b"%d" % process.pid, [])
    return family


def get(pid: int) -> Process | None:
    """None for a process that has ended, whether or not its parent has noticed."""
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):  # a zombie with threads still runs
        return None
    return Process(pid, int(fields[3]), int(fields[19]))


def own_pid(pid: int) -> int:
    """The number by which a process knows itself, which in a container is another."""
    rows = (line.split() for line in read(pid, "status").splitlines() if line.startswith(b"NSpid:"))
    return next((int(row[-1]) for row in rows), pid)


def is_frozen(process: Process) -> bool:
    """Stopped by a signal. A debugger's stop is `t`, and passes."""
    return read(process.pid, "stat").rpartition(b")")[2].split()[:1] == [b"T"]


def age(process: Process) -> float:
    """In seconds."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - process.start / os.sysconf("SC_CLK_TCK")


def boot_id() -> str:
    with suppress(FileNotFoundError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as stream:
        return stream.read().strip()
    return ""


def every() -> list[Process]:
    return list(filter(None, (get(int(name)) for name in os.listdir("/proc") if name.isdigit())))


def describe(pid: int) -> str:
    """Without its arguments, which may hold a key."""
    return f"{read(pid, 'comm').decode(errors='replace').strip()} (pid {pid})"


def fork_apart(work: Callable[[], None]) -> None:
    """Has a process of its own do `work`. It is no child of ours, so a program that we become never meets it."""
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    if os.fork() == 0:
        work()
    os._exit(0)


def wait_until(condition: Callable[[], object], timeout: float, interval: float = 0.05) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
    return True


def end(find: Callable[[], Iterable[Process]], timeout: float) -> None:
    """Ask the processes to end, and kill those that remain after `timeout`."""
    known = set(find())

    def send(number: int) -> set[Process]:
        known.update(find())
        alive = {process for process in known if get(process.pid) == process}
        for process in alive:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
        return alive

    send(signal.SIGTERM)
    send(signal.SIGCONT)  # a frozen process would sit out the timeout
    if not (wait_until(lambda: not send(0), timeout) or wait_until(lambda: not send(signal.SIGKILL), KILL_TIMEOUT)):
        stuck = ", ".join(describe(process.pid) for process in send(0))
        raise FleetError(f"{stuck} survived SIGKILL, which points to a hung GPU driver. Reboot the node.")
