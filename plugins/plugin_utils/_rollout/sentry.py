"""Keeps one call open to a node, which returns when its server changes. While it lasts, no turn needs a look there.

A sentry judges nothing. Once it has ended, for whatever reason, the next look is an ordinary one.
"""

from __future__ import annotations

import fcntl
import math
import os
import select
import signal
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Sequence

INTERVAL = 0.5
SENDING_SECONDS = 20  # a call that is not on its node by then is cut off


class Caller(Protocol):
    def call_apart(self, args: dict[str, Any]) -> object: ...


def stands(post: Path) -> bool:
    with suppress(FileNotFoundError), post.open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def place(post: Path, caller: Caller, args: dict[str, Any]) -> None:
    """A process of its own makes the call, and locks `post`. It ends with that file, or with ansible-playbook."""
    playbook = os.getppid()
    with post.open("wb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        if os.fork():  # a task's worker ends before its child, and need not wait for it
            return
        try:
            os.setsid()
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, its ssh would ignore the signal that ends it
            _let_go_of_all_but(stream.fileno())
            threading.Thread(target=_attend, args=(post, playbook, stream.fileno()), daemon=True).start()
            caller.call_apart(args)
        finally:
            os._exit(0)


def _let_go_of_all_but(kept: int) -> None:
    """Ansible, and whoever reads its output, wait for these to close."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in _descriptors() - {kept, nothing}:
        os.dup2(nothing, descriptor)


def _descriptors() -> set[int]:
    return {*map(int, os.listdir("/dev/fd"))}


def _attend(post: Path, playbook: int, lock: int) -> None:
    """A copy of Ansible for each node is too much memory. Once the call is sent, this file alone awaits its output."""
    _wait(post, playbook, [], SENDING_SECONDS)
    if outputs := list(filter(_is_read_pipe, _descriptors())):
        with suppress(OSError):  # one has just been closed, so the call is over
            for descriptor in (lock, *outputs):
                os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [sys.executable, "-IS", __file__, *map(str, (post, playbook, *outputs))])
    _wait(post, playbook, [], math.inf)


def _is_read_pipe(descriptor: int) -> bool:
    with suppress(OSError):
        is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        return is_read and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    return False


def _wait(post: Path, playbook: int, outputs: Sequence[int], seconds: float) -> None:
    """Returns after `seconds`. Anything else ends the sentry, with its ssh."""
    deadline = time.monotonic() + seconds
    with suppress(OSError):
        while post.exists() and not select.select(outputs, [], [], INTERVAL)[0]:
            os.kill(playbook, 0)
            if time.monotonic() >= deadline:
                return
    os.killpg(0, signal.SIGHUP)
    os._exit(0)


if __name__ == "__main__":
    _wait(Path(sys.argv[1]), int(sys.argv[2]), list(map(int, sys.argv[3:])), math.inf)
