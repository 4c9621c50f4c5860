"""Child processes with a deadline, and helper programs that run under the service's interpreter."""

from __future__ import annotations

import inspect
import json
import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence

from .errors import FleetError, tail

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    uid: int
    gid: int
    groups: Sequence[int]

    def assume(self) -> None:
        """Become this account, for good."""
        if os.geteuid() != self.uid:
            os.setgroups(list(self.groups))
            os.setgid(self.gid)
            os.setuid(self.uid)


class Finished(NamedTuple):
    status: int | None  # None if it ran past its deadline, negative if a signal ended it
    output: str  # stdout and stderr together

    @property
    def ok(self) -> bool:
        return self.status == 0

    def explain(self) -> str:
        """How it ended, and its last lines."""
        if self.status is None:
            ending = "ran past its deadline and was killed"
        elif self.status < 0:
            ending = f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        else:
            ending = f"exited with {self.status}"
        return f"{ending}:\n{tail(self.output)}" if self.output.strip() else f"{ending}, and printed nothing."


Runner = Callable[[Sequence[str], float, Mapping[str, str], str, Optional[Account]], Finished]


def run(
    argv: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    cwd: str = "/",
    account: Account | None = None,
) -> Finished:
    """Run `argv` in a process group of its own, which is killed at the deadline."""
    # A file and not a pipe: a grandchild that keeps the pipe open must not make us wait.
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                list(argv),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
                preexec_fn=account.assume if account else None,
            )
        except OSError as error:
            raise FleetError(f"Cannot run {argv[0]}: {error.strerror}. Check its path and permissions.") from error
        # Waiting with a timeout would poll, and add up to 50 ms to each of a call's many children.
        waiter = threading.Thread(target=child.wait, daemon=True)
        waiter.start()
        waiter.join(timeout)
        status = child.returncode
        if status is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            waiter.join(2)  # a process stuck in a driver cannot be reaped
        output.seek(0)
        return Finished(status, output.read().decode(errors="replace"))


def run_checked(argv: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> str:
    """The output of a command that must succeed."""
    finished = run(argv, timeout, env)
    if not finished.ok:
        raise FleetError(f"`{' '.join(argv)}` {finished.explain()}")
    return finished.output


def run_helper(
    helper: ModuleType,
    request: object,
    python: str,
    env: Mapping[str, str],
    timeout: float,
    account: Account | None = None,
    runner: Runner = run,
    below: str | None = None,
) -> tuple[Finished, Any]:
    """Run one of our modules as a program under another interpreter. Returns how it ended, and its last answer.

    The helper imports nothing of ours. It reads JSON from the file argv[1] and writes JSON to the file argv[2],
    since vLLM logs to stdout. Its sys.path[0] is an otherwise empty folder, made in `below` or else in /tmp.
    """
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-", dir=below) as folder:
        program, question, answer = (os.path.join(folder, name) for name in ("_helper.py", "request", "answer"))
        for path, text in ((program, inspect.getsource(helper)), (question, json.dumps(request))):
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(text)
        if account and account.uid != os.geteuid():
            for path in (folder, program, question):
                os.chown(path, account.uid, account.gid)
        finished = runner([python, "-B", program, question, answer], timeout, env, folder, account)
        try:
            with open(answer, encoding="utf-8") as stream:
                return finished, json.load(stream)
        except (FileNotFoundError, ValueError):  # it died early, which `finished` shows
            return finished, None
