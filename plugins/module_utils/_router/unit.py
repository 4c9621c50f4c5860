"""The router's systemd unit."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Dict

from .._base import children, durable
from .._base.errors import FleetError, tail
from .._store import codec
from .._store.store import Store
from .._supervisor.systemctl import HEADER, UNITS
from . import keeper, settings

KEEPER = "keeper.py"  # in the state folder
START_SECONDS = 60


@dataclass(frozen=True)
class Report:
    """What the keeper found at the end of its last pass."""

    stamp: str
    revision: int  # of the roster
    workers: Dict[str, bool]  # by URL: whether the router sends it requests
    ailments: Dict[str, str]


class Unit:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.service = f"{name}.service"
        self.file = os.path.join(UNITS, self.service)

    def check(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_./-]+", self.store.folder):  # StandardInput= knows no quoting
            raise FleetError(
                f"systemd cannot run the router from {self.store.folder!r}. Give vllm_router_state_dir a path of "
                "letters, digits, `_`, `.` and `-`."
            )
        if not os.path.isdir("/run/systemd/system"):
            raise FleetError("systemd is not running on this host, and the router needs it. Name another host.")
        if os.geteuid() != 0:
            raise FleetError("The router's systemd unit needs root. Set ansible_become for this host.")
        found = self.file if os.path.lexists(self.file) else self._show("FragmentPath")
        if os.path.lexists(found) and not self.is_ours():
            raise FleetError(
                f"{found} exists, and does not belong to the router in {self.store.folder}. Choose another "
                "vllm_router_service_name, or remove that unit."
            )

    def render(self, python: str, stop_timeout: int) -> str:
        return f"""{HEADER}
[Unit]
Description=vLLM router
Wants=network-online.target
After=network-online.target
RequiresMountsFor={self.store.folder}
StartLimitIntervalSec=0

[Service]
Type=notify
DynamicUser=yes
SyslogIdentifier={self.name}
RuntimeDirectory={self.name}
RuntimeDirectoryMode=0700
Environment=NO_COLOR=1
StandardInput=file:{self.store.path(settings.FILE)}
StandardOutput=journal
ExecStart={python} -I {self.store.path(KEEPER)}
TimeoutStartSec={START_SECONDS}
Restart=always
RestartSec=1
KillMode=mixed
TimeoutStopSec={stop_timeout}
LimitNOFILE=1048576
LimitCORE=0
TasksMax=infinity
NoNewPrivileges=yes
PrivateDevices=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes

[Install]
WantedBy=multi-user.target
"""

    def is_ours(self) -> bool:
        found = text(self.file) or ""
        return found.startswith(HEADER) and f" {self.store.path(KEEPER)}\n" in found

    def is_enabled(self) -> bool:
        return self._show("UnitFileState") == "enabled" and self._show("NeedDaemonReload") == "no"

    def is_running(self) -> bool:
        return self._show("MainPID") not in ("", "0")

    def report(self) -> Report | None:
        found = durable.read_json(os.path.join("/run", self.name, keeper.REPORT))
        return codec.decode(Report, found) if found else None

    def enable(self) -> None:
        self._control("enable", self.service)  # reloads too
        durable.sync(os.path.join(UNITS, "multi-user.target.wants"))

    def restart(self, stop_timeout: int) -> bool:
        """Whether the router has come up."""
        return children.run(["systemctl", "restart", self.service], stop_timeout + 2 * START_SECONDS).ok

    def uninstall(self) -> None:
        self._control("disable", "--now", self.service)
        children.run(["systemctl", "reset-failed", self.service], 60)  # refused unless it has failed
        durable.remove(self.file)
        self._control("daemon-reload")

    def log(self, since: float) -> str:
        children.run(["journalctl", "--sync"], 60)
        argv = [
            "journalctl",
            "--quiet",
            "--no-pager",
            "--output=cat",
            f"--unit={self.service}",
            f"--since=@{since:.6f}",
        ]
        return tail(children.run(argv, 60).output, 15)

    def _show(self, name: str) -> str:
        return self._control("show", "--value", f"--property={name}", self.service).strip()

    def _control(self, *words: str) -> str:
        return children.run_checked(["systemctl", *words], 3600)


def text(path: str) -> str | None:
    with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as stream:
        return stream.read()
    return None
