"""Running other programs: quietly, or with signs of life."""

from __future__ import annotations

import fcntl
import os
import selectors
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from .layout import CHECKOUT, CONTROLLER, LOGS

HEARTBEAT_SECONDS = 10


class ToolError(Exception):
    """A failure whose message says what to do next. It is shown without a traceback."""


def run_tool(main: Callable[[], int | None]) -> None:
    """The entry point of every tool."""
    os.umask(0o022)  # service accounts on lab nodes read what the tools install
    try:
        sys.exit(main())
    except ToolError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def say(message: str) -> None:
    print(message, flush=True)


def tail(text: str, lines: int = 25) -> str:
    return "\n".join(text.strip().splitlines()[-lines:])


def controller_environment() -> dict[str, str]:
    """This environment, with the controller's programs first on PATH and the checkout's Ansible settings."""
    return {
        **os.environ,
        "PATH": f"{CONTROLLER / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "ANSIBLE_CONFIG": str(CHECKOUT / "ansible.cfg"),
    }


def succeeds(*argv: str | Path) -> bool:
    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def output(*argv: str | Path) -> str:
    """What a short command prints. It must succeed."""
    command = shlex.join(map(str, argv))
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ToolError(f"Cannot run `{command}`: {error.strerror}.") from error
    if done.returncode:
        raise ToolError(f"`{command}` exited with {done.returncode}:\n{tail(done.stdout + done.stderr)}")
    return done.stdout


def long_step(title: str, log_name: str, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
    """Run a command into a log file, and show its latest line now and then. It must succeed."""
    say(f"{title} ...")
    LOGS.mkdir(parents=True, exist_ok=True)
    log = LOGS / f"{log_name}.log"
    started = time.monotonic()
    with log.open("wb") as stream:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=env, cwd=CHECKOUT)
    while child.returncode is None:
        try:
            child.wait(HEARTBEAT_SECONDS)
        except subprocess.TimeoutExpired:
            say(f"  {time.monotonic() - started:4.0f} s  {tail(log.read_text(errors='replace'), 1)[:90]}")
    if child.returncode:
        ending = tail(log.read_text(errors="replace"))
        raise ToolError(f"{title} failed with status {child.returncode}. The end of {log}:\n{ending}")
    say(f"  done in {time.monotonic() - started:.0f} s")


def relay(argv: Sequence[str | Path], env: Mapping[str, str]) -> int:
    """Run a command, pass its output on, and fill its silences with signs of life. Returns its exit status."""
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, cwd=CHECKOUT
    ) as child, selectors.DefaultSelector() as selector:
        assert child.stdout
        selector.register(child.stdout, selectors.EVENT_READ)
        heard = time.monotonic()
        while True:
            if selector.select(HEARTBEAT_SECONDS):
                data = os.read(child.stdout.fileno(), 65536)
                if not data:
                    break
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
                heard = time.monotonic()
            elif child.poll() is None:
                say(f"  still working, {time.monotonic() - heard:.0f} s")
            else:  # something that it left running holds the pipe
                break
    return child.returncode


@contextmanager
def exclusive(path: Path, holder: str) -> Iterator[None]:
    """Hold a file lock, which dies with this process. `holder` names whom a second caller waits for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for {holder} ...")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
