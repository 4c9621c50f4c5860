"""One cgroup a node. Its systemd needs one, and it tells exactly which processes are the lab's."""

from __future__ import annotations

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ..commands import ToolError, succeeds

ROOT = Path("/sys/fs/cgroup")
KILL_SECONDS = 60


def host_runs_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def hierarchies(root: Path = ROOT) -> dict[str, Path]:
    """The hierarchies in which systemd tracks processes, by their label in /proc/self/cgroup."""
    if (root / "cgroup.controllers").exists():
        return {"": root}
    mounts = {"name=systemd": root / "systemd", "": root / "unified"}  # version 1 has the first, hybrid both
    return {label: path for label, path in mounts.items() if (path / "cgroup.procs").exists()}


def require_writable() -> None:
    found = hierarchies()
    if not found or not all(os.access(path, os.W_OK) for path in found.values()):
        raise ToolError(
            f"The lab needs a writable cgroup2 at {ROOT}, or a name=systemd hierarchy at {ROOT}/systemd, "
            f"and found {', '.join(f'{path} read-only' for path in found.values()) or 'neither'}. Mount one."
        )


def launcher(name: str) -> list[str]:
    """What goes before a node's command. Where systemd runs, it owns the cgroups and must make ours."""
    if not host_runs_systemd():
        return []
    return ["systemd-run", "--quiet", "--scope", "--collect", "--slice=machine", "-pDelegate=yes", f"--unit={name}"]


def enter(name: str) -> None:
    """Move this process into a new cgroup below its present one, whose limits therefore still hold."""
    if host_runs_systemd():
        return
    current = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for label, mount in hierarchies().items():
        parent = mount / current[label].lstrip("/")
        group = (parent if parent.is_dir() else mount) / f"{name}.scope"  # a container may see only its own part
        group.mkdir()
        (group / "cgroup.procs").write_text(str(os.getpid()))


def find(pattern: str) -> list[Path]:
    """The cgroups of the nodes whose name matches a glob, in every hierarchy."""
    folders = (Path(folder) for folder, _, _ in os.walk(ROOT))
    return [folder for folder in folders if folder.match(f"{pattern}.scope")]


def processes(groups: list[Path]) -> set[int]:
    found: set[int] = set()
    for group in groups:
        for folder, _, _ in os.walk(group):
            try:
                found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):  # removed meanwhile
                    raise
    return found - {0}  # a process outside this PID namespace reads as 0, which kill() takes for our own group


def _remove(group: Path) -> None:
    for folder, _, _ in os.walk(group, topdown=False):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EBUSY):
                raise


def destroy(pattern: str) -> None:
    """Kill every process of the matching nodes, with no chance to clean up, and remove their cgroups."""
    deadline = time.monotonic() + KILL_SECONDS
    while groups := find(pattern):
        alive = processes(groups)
        if time.monotonic() > deadline:
            raise ToolError(f"Processes {sorted(alive)} in {groups[0]} outlived SIGKILL. See what they wait for.")
        for ending in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that none reacts to another's death
            for pid in alive:
                with suppress(ProcessLookupError):
                    os.kill(pid, ending)
        if not alive:
            if host_runs_systemd():
                # This fails for a scope that systemd has collected already. The loop checks the outcome.
                succeeds("systemctl", "stop", *{group.name for group in groups})
            for group in groups:
                _remove(group)
        time.sleep(0.05)
