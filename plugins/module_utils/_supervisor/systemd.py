"""The server as a systemd unit, and its rehearsal as a short-lived one with the same account, sandbox and limits."""

from __future__ import annotations

import glob
import json
import os
import re
import time
from typing import Iterable, Iterator, Mapping, Sequence

from .._base import children
from .._base.children import Account, Finished
from .._base.errors import FleetError
from .._base.processes import Process
from . import systemctl, unit
from .supervisor import Supervisor
from .systemctl import Unit

# What decides what a process may do. Other settings run commands, or describe a long-lived service.
_CONFINES = re.compile(
    r"(User|Group|SupplementaryGroups|NoNewPrivileges|(Protect|Private|Restrict|SystemCall|Limit|Device)\w+|\w+Paths"
    r"|MemoryDenyWriteExecute|LockPersonality|TemporaryFileSystem|SELinuxContext|AppArmorProfile"
    r"|CapabilityBoundingSet|AmbientCapabilities)\s*=\s*(.*)"
)
# Like the launcher, it becomes the command, with an environment that never meets systemd's quoting.
_ENTER = """
import json, os, sys
argv, env = json.load(open("command"))
output = os.open("output", os.O_WRONLY)
os.dup2(output, 1), os.dup2(output, 2)
if env.get("HOME", "").startswith("/tmp/"):
    os.makedirs(env["HOME"], exist_ok=True)
os.execve(argv[0], argv, env)
"""
_RUNS = re.compile(r"(?m)^User=.*|^ExecStart=|(?<= -IS ).* serve$")
_SLACK = 120  # seconds for systemd itself


class Systemd(Supervisor):
    has_unit = True
    default_user = "vllm"

    @property
    def unit(self) -> Unit:
        return Unit(self.server.name)

    @property
    def drop_in(self) -> str:
        return os.path.join(self.unit.file + ".d", "10-fleetops-vllm-mounts.conf")

    @property
    def _mark(self) -> str:
        return self.store.path("launcher").replace("%", "%%")

    @property
    def text(self) -> str:
        return unit.render(self.server, self.store, self.python)

    def check(self) -> None:
        unit.render(self.server, self.store, self.python)  # refuses a path that systemd cannot run from
        if not systemctl.is_running():
            raise FleetError("systemd is not running on this node. Set vllm_service_manager to process.")
        if os.geteuid() != 0:
            raise FleetError("A systemd unit needs root. Set ansible_become, or vllm_service_manager to process.")
        if found := self.unit.foreign(self._mark):
            raise FleetError(
                f"{found} exists, and does not belong to the state folder {self.store.folder}. "
                "Choose another vllm_service_name, or remove that unit."
            )

    def run_like_the_server(
        self, argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str, account: Account | None
    ) -> Finished:
        """systemd itself starts the interpreter, as it will for the server, so SELinux and AppArmor have their say."""
        settings = confines(self.text, _drop_ins(self.unit))
        return _run_once(Unit(f"fleetops-vllm-rehearsal-{self.server.name}"), settings, argv, timeout, env, folder)

    def is_installed(self) -> bool:
        """Whether the unit runs our launcher. `install` mends any other line without a restart."""
        ours, found = ({*_RUNS.findall(each or "")} for each in (self.text, systemctl.text(self.unit.file)))
        return found == ours and self.unit.show("UnitFileState") == ["enabled"]

    def install(self, needed_paths: Sequence[str]) -> bool:
        mounts = unit.drop_in([self.store.folder, *needed_paths])
        return self.unit.install({self.unit.file: self.text, self.drop_in: mounts})

    def uninstall(self) -> None:
        if self.unit.is_ours(self._mark):
            self.unit.uninstall(self.drop_in)

    def start(self, key: str | None) -> None:
        self.unit.start()

    def stop(self) -> None:
        self.unit.stop(self.server.stop_timeout)
        self.remove_container()

    def main(self) -> Process | None:
        return self.unit.main()

    def members(self) -> list[Process]:
        return list(dict.fromkeys([*self.unit.members(), *self.in_container()]))

    def log(self, since: float) -> Iterator[bytes]:
        return self.unit.log(since)

    def log_tail(self, lines: int, since: float) -> list[str]:
        return self.unit.log_tail(lines, since)


def confines(text: str, overrides: Iterable[str]) -> list[str]:
    """Of a unit and its drop-ins. Without the server's own writable folders, which a rehearsal must leave alone."""
    own = [line for line in text.splitlines() if not line.startswith("ReadWritePaths=")]
    theirs = [line.strip() for each in overrides for line in re.sub(r"\\\r?\n", " ", each).splitlines()]
    return [f"{found[1]}={found[3]}" for found in map(_CONFINES.fullmatch, own + theirs) if found]


def _drop_ins(service: Unit) -> list[str]:
    """Their texts, in the order in which systemd reads them."""
    folders = (f"{top}/systemd/system/{service.name}.d" for top in ("/usr/lib", "/run", "/etc"))
    paths = {os.path.basename(path): path for folder in folders for path in glob.glob(f"{folder}/*.conf")}
    return [systemctl.text(path) or "" for __, path in sorted(paths.items())]


def _run_once(
    once: Unit, confined: Sequence[str], argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str
) -> Finished:
    """`folder` belongs to the unit's account, and is the only one that it may write."""
    owner, began = os.stat(folder), time.time()
    for file, text in (("command", json.dumps([list(argv), dict(env)])), ("output", "")):
        with open(os.path.join(folder, file), "w", encoding="utf-8") as stream:
            stream.write(text)
            os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
    own = [f"WorkingDirectory={folder}", f'ReadWritePaths="{folder}"', f"TimeoutStartSec={max(timeout, 1):.0f}"]
    settings = [f"--property={each}" for each in (*confined, *own, "Type=oneshot", "KillSignal=SIGKILL")]
    _forget(once)  # what a killed run left
    try:
        # A oneshot's start lasts until it ends. --wait would need D-Bus, which a small node may lack.
        command = ["systemd-run", "--quiet", f"--unit={once.name}", *settings, argv[0], "-IS", "-c", _ENTER]
        started = children.run(command, timeout + _SLACK)
        output = systemctl.text(os.path.join(folder, "output")) or ""
        return Finished(0, output) if started.ok else _failure(once, started, output, began)
    finally:
        _forget(once)


def _failure(once: Unit, started: Finished, output: str, began: float) -> Finished:
    result, status = once.show("Result", "ExecMainStatus")
    if result == "success":  # the unit was never made
        return started
    if result == "timeout":
        return Finished(None, output)
    if result == "exit-code" and not output:
        lines = once.log_tail(100, began)
        output = "".join(f"{line}\n" for line in lines if not line.startswith(("Starting ", "Failed to start ")))
        output += (
            "It ran under the unit's account and sandbox, which has a /tmp and /var/tmp of its own. Keep the "
            "interpreter in a folder such as /opt, where that account can read it and SELinux lets systemd run it."
        )
    return Finished(-int(status) if result in ("signal", "core-dump") else int(status) or 1, output)


def _forget(once: Unit) -> None:
    children.run(["systemctl", "stop", once.name], _SLACK)  # refused for a unit that is not loaded
    once.forget_failures()
