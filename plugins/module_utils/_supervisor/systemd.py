"""The server as a systemd unit."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from typing import Iterator, Mapping, Sequence

from .._base import children, digests, durable, processes
from .._base.children import Account, Finished
from .._base.errors import FleetError
from .._base.processes import Process
from . import transient, unit
from .supervisor import Supervisor

UNITS = "/etc/systemd/system"
TIMEOUT = 960


class Systemd(Supervisor):
    default_user = "vllm"

    @property
    def name(self) -> str:
        return self.server.name + ".service"

    @property
    def file(self) -> str:
        return os.path.join(UNITS, self.name)

    @property
    def drop_in(self) -> str:
        return os.path.join(self.file + ".d", "10-fleetops-vllm-mounts.conf")

    def render(self, used_paths: Sequence[str]) -> str:
        return unit.render(self.server, self.store, used_paths)

    def check(self) -> None:
        if not os.path.isdir("/run/systemd/system"):
            raise FleetError("systemd is not running on this node. Set vllm_service_manager to process.")
        if os.geteuid() != 0:
            raise FleetError("A systemd unit needs root. Set ansible_become, or vllm_service_manager to process.")
        # A unit of ours would hide a vendor's of the same name, wherever that lies, and stop its server.
        found = self.file if os.path.lexists(self.file) else self._show("FragmentPath")
        if os.path.lexists(found) and not self._is_ours():
            raise FleetError(
                f"{found} exists, and does not belong to the state folder {self.store.folder}. "
                "Choose another vllm_service_name, or remove that unit."
            )

    def run_like_the_server(
        self, argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str, account: Account | None
    ) -> Finished:
        confines = transient.properties(self.server.unit or "", transient.drop_ins(self.name))
        return transient.run(f"fleetops-vllm-rehearsal-{self.name}", confines, argv, timeout, env, folder)

    def is_installed(self) -> bool:
        return _text(self.file) == self.server.unit and self._show("UnitFileState") == "enabled"

    def install(self, needed_paths: Sequence[str]) -> bool:
        files = {
            self.file: self.server.unit or "",
            self.drop_in: unit.drop_in([self.store.folder, *needed_paths]),
        }
        stale = {path: text for path, text in files.items() if _text(path) != text}
        if not stale and self._properties("UnitFileState", "NeedDaemonReload") == ["enabled", "no"]:
            return False
        for path, text in stale.items():
            durable.make_folder(os.path.dirname(path))
            durable.write(path, text.encode())
        self._control("enable", self.name)  # reloads too
        durable.sync(os.path.join(UNITS, "multi-user.target.wants"))
        return True

    def uninstall(self) -> None:
        if self._is_ours():
            self._forget_failures()
            self._control("disable", "--no-reload", self.name)
            durable.remove(self.drop_in)
            if os.path.isdir(self.file + ".d") and not os.listdir(self.file + ".d"):
                os.rmdir(self.file + ".d")
            durable.remove(self.file)
            self._control("daemon-reload")

    def start(self, key: str | None) -> None:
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

    def _forget_failures(self) -> None:
        """Deliberate starts must not count as a crash loop. systemctl refuses this for a unit that is not loaded."""
        children.run(["systemctl", "reset-failed", self.name], 60)

    def _is_ours(self) -> bool:
        text = _text(self.file) or ""
        return text.startswith(unit.HEADER) and self.store.path("launcher").replace("%", "%%") in text

    def _show(self, name: str) -> str:
        return self._properties(name)[0]

    def _properties(self, *names: str) -> list[str]:
        shown = self._control("show", f"--property={','.join(names)}", self.name)
        values = dict(line.partition("=")[::2] for line in shown.splitlines())
        return [values.get(name, "") for name in names]

    def _control(self, *words: str) -> str:
        return children.run_checked(["systemctl", *words], TIMEOUT + self.server.stop_timeout)


def _text(path: str) -> str | None:
    with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as stream:
        return stream.read()
    return None
