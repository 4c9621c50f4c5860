"""The first process of each of our containers, under the image's Python. It imports nothing of ours.

Its source and its order arrive on stdin, so no variable is on a command line or in the container's settings. When
stdin ends, whoever started the container is gone, and it ends too.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

# Variables that name a folder for downloads or compiled code, which must outlast the container.
CACHES = re.compile(r"(HF|TORCH)_HOME|\w+_CACHE(_DIR|_ROOT|_HOME)?|HOME")


def is_vain_cache(name: str, folder: str) -> bool:
    """One that the image names, which has nothing to read, and is closed to our account or goes with the container."""
    if not (CACHES.fullmatch(name) and os.path.isabs(folder)):
        return False
    if os.path.isfile(folder) or any(files for __, _folders, files in os.walk(folder, followlinks=True)):
        return False
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return not os.access(folder, os.W_OK) or os.stat(folder).st_dev == os.stat("/").st_dev


def become(order: dict[str, Any]) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(order["folder"])
        has_home = "HOME" in order["env"]  # to which a cache falls back
        own = {name: value for name, value in os.environ.items() if not (has_home and is_vain_cache(name, value))}
        os.execvpe(order["argv"][0], order["argv"], {**own, **order["env"]})
    except OSError as error:
        os.write(2, f"Cannot run {order['argv'][0]} in the image: {error.strerror}.\n".encode())
    finally:
        os._exit(127)


def main(order: dict[str, Any]) -> NoReturn:
    os.dup2(1, 2)  # which leaves stderr to the engine
    if order["note"]:
        open(order["note"], "w").close()
    child, asked = os.fork(), threading.Event()
    if child == 0:
        become(order)

    def end(*signalled: object) -> None:
        if not asked.is_set():
            asked.set()
            signal.alarm(max(order["patience"], 1))
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGTERM)
                os.killpg(child, signal.SIGCONT)

    def follow_stdin() -> None:
        sys.stdin.read()
        end()

    signal.signal(signal.SIGALRM, lambda *signalled: os._exit(128 + signal.SIGKILL))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, end)
    threading.Thread(target=follow_stdin, daemon=True).start()
    pid = status = 0
    while pid != child:
        pid, status = os.wait()
    with suppress(ChildProcessError):
        while asked.is_set():  # its workers get their time too. Our own end kills what is left.
            os.wait()
    if order["note"] and not asked.is_set():
        with suppress(FileNotFoundError):
            os.unlink(order["note"])
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))
