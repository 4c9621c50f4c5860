"""Keeps one call open to a node, which returns when its server changes. While it lasts, no turn needs a look there.

A sentry judges nothing. Once it has ended, for whatever reason, the next look is an ordinary one.
"""

from __future__ import annotations

import fcntl
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

INTERVAL = 0.5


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
            _let_go_of_all_but(stream.fileno())
            threading.Thread(target=_end_with, args=(post, playbook), daemon=True).start()
            caller.call_apart(args)
        finally:
            os._exit(0)


def _let_go_of_all_but(kept: int) -> None:
    """Ansible, and whoever reads its output, wait for these to close."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {kept, nothing}:
        os.dup2(nothing, descriptor)


def _end_with(post: Path, playbook: int) -> None:
    with suppress(ProcessLookupError):
        while post.exists():
            os.kill(playbook, 0)
            time.sleep(INTERVAL)
    os.killpg(0, signal.SIGHUP)  # with its ssh
    os._exit(0)
