"""The server as a systemd unit."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from typing import Iterator

from .._base import children, durable
from .._base.errors import FleetError
from . import processes, unit
from .manager import Manager
from .processes import Process

UNITS = "/etc/systemd/system"
TIMEOUT = 960


class Systemd(Manager):
    @property
    def name(self) -> str:
        return self.server["name"] + ".service"

    @property
    def file(self) -> str:
        return os.path.join(UNITS, self.name)

    def check(self) -> None:
        if not os.path.isdir("/run/systemd/system"):
            raise FleetError("systemd is not running on this node. Set vllm_service_manager to process.")
        if os.geteuid() != 0:
            raise FleetError("A systemd unit needs root. Set ansible_become, or vllm_service_manager to process.")
        text = self._text()
        if text is not None and not self._is_ours(text):
            raise FleetError(
                f"{self.file} exists, and does not belong to the state folder {self.store.folder}. "
                "Choose another vllm_service_name, or remove that unit."
            )

    def is_installed(self) -> bool:
        return self._text() == self.server["unit"] and self._show("UnitFileState") == "enabled"

    def install(self) -> None:
        if not self.is_installed() or self._show("NeedDaemonReload") == "yes":
            durable.write(self.file, (self.server["unit"] or "").encode())
            self._control("enable", self.name)  # reloads too
            durable.sync(os.path.join(UNITS, "multi-user.target.wants"))

    def uninstall(self) -> None:
        if self._is_ours(self._text() or ""):
            self._forget_failures()
            self._control("disable", "--no-reload", self.name)
            durable.remove(self.file)
            self._control("daemon-reload")

    def start(self) -> None:
        self._forget_failures()
        self._control("start", self.name)

    def stop(self) -> None:
        members = self.members()
        if self._show("ActiveState") != "inactive":
            self._control("stop", self.name)
        processes.end(lambda: members, 0)  # systemd gives up on processes that hang in a driver

    def main(self) -> Process | None:
        return processes.get(int(self._show("MainPID") or 0))

    def members(self) -> list[Process]:
        group = self._show("ControlGroup").encode()
        if not group:
            return []

        def is_member(process: Process) -> bool:
            return any(line.endswith(group) for line in processes.read(process.pid, "cgroup").splitlines())

        return list(filter(is_member, processes.every()))

    def log(self, since: float) -> Iterator[str]:
        """A process that has died may have been restarted already, so its lines are found by time."""
        children.run_checked(["journalctl", "--sync"], 60)
        argv = ["journalctl", "--no-pager", "--all", "--output=cat", f"--unit={self.name}", f"--since=@{since:.6f}"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, encoding="utf-8", errors="replace") as reader:
            yield from (line.rstrip("\n") for line in reader.stdout or ())
        if reader.returncode:
            raise FleetError(f"`{' '.join(argv)}` exited with {reader.returncode}. Check systemd-journald.")

    def _forget_failures(self) -> None:
        """Deliberate starts must not count as a crash loop. systemctl refuses this for a unit that is not loaded."""
        children.run(["systemctl", "reset-failed", self.name], 60)

    def _is_ours(self, text: str) -> bool:
        return text.startswith(unit.HEADER) and self.store.path("launcher").replace("%", "%%") in text

    def _text(self) -> str | None:
        with suppress(FileNotFoundError), open(self.file, encoding="utf-8", errors="replace") as stream:
            return stream.read()
        return None

    def _show(self, name: str) -> str:
        return self._control("show", "--value", f"--property={name}", self.name).strip()

    def _control(self, *words: str) -> str:
        return children.run_checked(["systemctl", *words], TIMEOUT + self.server["stop_timeout"])
