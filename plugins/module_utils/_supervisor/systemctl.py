"""The one client of systemd, for the server's unit and the endpoint's."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from typing import Iterator, Mapping

from .._base import children, digests, durable, processes
from .._base.errors import FleetError
from .._base.processes import Process

UNITS = "/etc/systemd/system"
HEADER = "# Managed by fleetops.vllm. Put your own settings in a drop-in."
TIMEOUT = 960
_NO_LOGIN = b"4294967295"


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def is_plain(path: str) -> bool:
    return path.isprintable() and not set(path) & set("\"'\\$")


def word(path: str) -> str:
    """As one word of a unit's line."""
    if not is_plain(path):
        raise FleetError(f"systemd cannot run from the path {path!r}. Use one without quotes, backslashes or $.")
    escaped = path.replace("%", "%%")
    return f'"{escaped}"' if " " in path else escaped


def text(path: str) -> str | None:
    with suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="replace") as stream:
        return stream.read()
    return None


class Unit:
    def __init__(self, name: str) -> None:
        self.name = f"{name}.service"
        self.file = os.path.join(UNITS, self.name)

    def show(self, *properties: str) -> list[str]:
        shown = _systemctl("show", f"--property={','.join(properties)}", self.name)
        values = dict(line.partition("=")[::2] for line in shown.splitlines())
        return [values.get(name, "") for name in properties]

    def main(self) -> Process | None:
        return processes.get(int(self.show("MainPID")[0] or 0))

    def members(self) -> list[Process]:
        group = self.show("ControlGroup")[0].encode()

        def is_member(process: Process) -> bool:
            return any(line.endswith(group) for line in processes.read(process.pid, "cgroup").splitlines())

        return list(filter(is_member, processes.every())) if group else []

    def is_ours(self, mark: str) -> bool:
        """`mark` is a text that only this state folder's unit has."""
        found = text(self.file) or ""
        return found.startswith(HEADER) and mark in found

    def foreign(self, mark: str) -> str | None:
        """Another's unit of this name. Ours would hide it, wherever it lies, and stop its server."""
        found = self.file if os.path.lexists(self.file) else self.show("FragmentPath")[0]
        return found if os.path.lexists(found) and not self.is_ours(mark) else None

    def is_current(self, files: Mapping[str, str]) -> bool:
        """Whether these texts are in place, loaded and enabled."""
        is_written = all(text(path) == wanted for path, wanted in files.items())
        return is_written and self.show("UnitFileState", "NeedDaemonReload") == ["enabled", "no"]

    def install(self, files: Mapping[str, str]) -> bool:
        """Disturbs nothing that runs. True for a change."""
        if self.is_current(files):
            return False
        for path, wanted in files.items():
            if text(path) != wanted:
                durable.make_folder(os.path.dirname(path))
                durable.write(path, wanted.encode())
        self.control("enable")  # reloads too
        durable.sync(os.path.join(UNITS, "multi-user.target.wants"))
        return True

    def uninstall(self, *drop_ins: str) -> None:
        self.forget_failures()
        _systemctl("disable", "--no-reload", self.name)
        for path in drop_ins:
            durable.remove(path)
        if os.path.isdir(self.file + ".d") and not os.listdir(self.file + ".d"):
            os.rmdir(self.file + ".d")
        durable.remove(self.file)
        _systemctl("daemon-reload")

    def start(self) -> None:
        self.forget_failures()
        self.control("start")

    def stop(self, timeout: float) -> None:
        """Returns once none of its processes is left."""
        members = self.members()
        if self.show("ActiveState") != ["inactive"]:
            self.control("stop", timeout)
        processes.end(lambda: members, 0)  # systemd gives up on processes that hang in a driver

    def control(self, verb: str, timeout: float = 0) -> None:
        """`timeout` is what the unit itself may take to stop."""
        _systemctl(verb, self.name, timeout=TIMEOUT + timeout)

    def forget_failures(self) -> None:
        """Deliberate starts must not count as a crash loop. systemctl refuses this for a unit that is not loaded."""
        children.run(["systemctl", "reset-failed", self.name], 60)

    def log(self, since: float) -> Iterator[bytes]:
        argv = self._journal(since)
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as reader:
            yield from digests.chunks(reader.stdout) if reader.stdout else ()
        if reader.returncode:
            raise FleetError(f"`{' '.join(argv)}` exited with {reader.returncode}. Check systemd-journald.")

    def log_tail(self, lines: int, since: float) -> list[str]:
        # Given --since, journalctl counts --lines from the oldest, unless it reads backwards.
        return children.run_checked([*self._journal(since), "--reverse", f"--lines={lines}"], 60).splitlines()[::-1]

    def _journal(self, since: float) -> list[str]:
        """A process that has died may have been restarted already, so its lines are found by time."""
        children.run_checked(["journalctl", "--sync"], 60)
        plain = ["--quiet", "--no-pager", "--all", "--output=cat"]
        return ["journalctl", *plain, f"--unit={self.name}", f"--since=@{since:.6f}"]


def commands() -> Iterator[tuple[str, str, str]]:
    """A service's name, a working folder and a command: each that starts an active service, or now runs in one."""
    for block in _systemctl("show", "--property=Id,WorkingDirectory,ExecStart", "--state=active", "*.service").split(
        "\n\n"
    ):
        values = dict(line.partition("=")[::2] for line in block.splitlines())
        for command in re.findall(r"argv\[\]=(.*?) ; ignore_errors=", block):
            yield values["Id"], values.get("WorkingDirectory", ""), command
    for process in processes.every():
        unit = re.search(rb"(?m)^(?:0:|\d+:name=systemd):.*/([^/]+\.service)$", processes.read(process.pid, "cgroup"))
        is_of_a_login = processes.read(process.pid, "loginuid") not in (b"", _NO_LOGIN)  # which may lie in sshd's
        if unit and not is_of_a_login:
            command = processes.read(process.pid, "cmdline").replace(b"\0", b" ")
            yield os.fsdecode(unit[1]), _working_folder(process), os.fsdecode(command)


def _working_folder(process: Process) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/cwd")
    return ""


def _systemctl(*words: str, timeout: float = TIMEOUT) -> str:
    return children.run_checked(["systemctl", *words], timeout)
