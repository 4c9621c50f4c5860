"""This run's name on the nodes, and whether another run is still alive."""

from __future__ import annotations

import getpass
import os
import socket
import subprocess
from contextlib import suppress
from typing import Any, Mapping

from ...module_utils._base import digests, processes
from ...module_utils._slot.holder import Run
from .._base.board import Board, run_folder


def _machine() -> str:
    with suppress(FileNotFoundError):
        return processes.boot_id() + os.readlink("/proc/self/ns/pid")
    return ""


def this_run(task_vars: Mapping[str, Any]) -> Run:
    """From a worker, whose parent is ansible-playbook."""
    pid, host = os.getppid(), socket.gethostname()
    process = processes.get(pid)
    if "awx_job_id" in task_vars:
        who = f"{task_vars.get('awx_user_name', 'a schedule')} (AWX job {task_vars['awx_job_id']})"
    else:
        who = f"{_user()}@{host} (pid {pid})"
    run_id = digests.of_value([host, pid, str(run_folder())])[:16]
    return Run(run_id, who, _machine() if process else "", pid, process.start if process else 0)


def inventory_commit(task_vars: Mapping[str, Any]) -> str:
    """With `+` if its folder has changes that are not committed. Empty outside of git."""
    folder = task_vars.get("inventory_dir")
    if "awx_project_revision" in task_vars or not folder:
        return str(task_vars.get("awx_project_revision", ""))[:12]

    def git(*words: str) -> str:
        with suppress(OSError, subprocess.TimeoutExpired):
            argv = ["git", "--no-optional-locks", "-C", str(folder), *words]
            return subprocess.run(argv, capture_output=True, timeout=20, check=False).stdout.decode(errors="replace")
        return ""

    def ask() -> str:
        commit = git("rev-parse", "--verify", "--quiet", "HEAD")[:12]
        return commit + "+" * bool(commit and git("status", "--porcelain", "--", "."))

    return str(Board("commits").once(digests.of_value(str(folder)), ask))


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's uid need not have a name
        return getpass.getuser()
    return str(os.getuid())


def is_alive(run: Run) -> bool | None:
    """None if it runs where this process cannot see it."""
    if not run.machine or run.machine != _machine():
        return None
    process = processes.get(run.pid)
    return process is not None and process.start == run.start
