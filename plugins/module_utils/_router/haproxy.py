"""The running HAProxy, in a unit of our own. Every change is a reload, which closes no port and cuts no request."""

from __future__ import annotations

import csv
import os
import re
import shutil
import socket
import time
from contextlib import suppress
from typing import Iterable

from .._base import children, durable, processes
from .._base.errors import FleetError, tail
from .._store.store import Store
from .._supervisor import accounts, systemctl
from . import configuration, roster
from .configuration import CONTROL, PARTS, Configuration
from .roster import Member, Roster

FILE = "haproxy.cfg"  # in the state folder
RUN = "/run"
OLDEST = (2, 4)
ACCOUNT = "haproxy"  # which the package makes
RELOAD_SECONDS = 20


def program() -> str | None:
    return shutil.which("haproxy", path=os.pathsep.join([os.environ.get("PATH", ""), children.SYSTEM_PATH]))


def refuse_unfit(path: str) -> None:
    described = children.run_checked([path, "-vv"], 30)
    found = re.search(r"version ((\d+)\.(\d+)\S*)", described)
    advice = "Install a newer package, or give vllm_router_host a host with Debian 12, Ubuntu 22.04 or later."
    if not found or (int(found[2]), int(found[3])) < OLDEST:
        which = f"version {found[1]}" if found else "of an unknown version"
        raise FleetError(f"{path} is {which}, and the router needs HAProxy {OLDEST[0]}.{OLDEST[1]} or later. {advice}")
    lacking = [name for name in ("LUA", "OPENSSL", "PROMEX") if not re.search(rf"\+{name}\b", described)]
    if lacking:
        raise FleetError(f"{path} was built without {' and '.join(lacking)}, which the router needs. {advice}")


def advice(name: str, member: Member, why: str) -> str:
    if member.trust and "Layer6" in why:
        return (
            f"it cannot verify the certificate of {name} at {member.url}: {why}. If that has not expired, append its "
            "authority's certificate to ssl_certfile, or install that on the router's host."
        )
    return f"it cannot use {member.url} of {name}: {why}. Check vllm_address, vllm_host, and any firewall between them."


class HAProxy:
    def __init__(self, store: Store, name: str, script: str) -> None:
        self.store, self.name, self.script = store, name, script
        self.unit, self.file = systemctl.Unit(name), store.path(FILE)
        self.run_folder = os.path.join(RUN, name)

    def unit_text(self, stop_timeout: int) -> str:
        return f"""{systemctl.HEADER}
[Unit]
Description=vLLM router
Wants=network-online.target
After=network-online.target
RequiresMountsFor={self.store.folder}
StartLimitIntervalSec=0

[Service]
Type=notify
SyslogIdentifier={self.name}
RuntimeDirectory={self.name}
ExecStart={program()} -Ws -f {self.file}
ExecReload=/bin/sh -c 'kill -USR2 $MAINPID'
KillMode=mixed
KillSignal=SIGUSR1
TimeoutStopSec={stop_timeout}
Restart=always
RestartSec=1
LimitNOFILE=131072
LimitCORE=0
# Bodies are held in memory, and this machine may run a server too.
MemoryMax=50%
NoNewPrivileges=yes
CapabilityBoundingSet=CAP_NET_BIND_SERVICE CAP_SETUID CAP_SETGID CAP_CHOWN CAP_FOWNER CAP_KILL
ProtectSystem=strict
ProtectHome=read-only
PrivateDevices=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes

[Install]
WantedBy=multi-user.target
"""

    def configuration(self, wanted: Roster) -> Configuration:
        if not accounts.exists(ACCOUNT):
            raise FleetError(f"This host has no account {ACCOUNT}. Install the distribution's package haproxy.")
        return Configuration(wanted, self.script, self.store.folder, self.run_folder, ACCOUNT)

    def stamp(self) -> str | None:
        """Of the configuration that runs, if one does."""
        found = re.search(r"^description: (\w+)$", self._ask("show info"), re.MULTILINE | re.IGNORECASE)
        return found[1] if found else None

    def is_current(self, wanted: Configuration) -> bool:
        return not self._stale({**wanted.parts, self.file: wanted.text}) and self.stamp() in (None, wanted.stamp)

    def apply(self, wanted: Roster) -> None:
        """One that is not running gets it at its start. If this fails, all is as it was."""
        made, before = self.configuration(wanted), systemctl.text(self.file)
        if not self.is_current(made):
            self._write(made)
            began = time.time()
            if self.stamp() not in (None, made.stamp) and not self._reload(made.stamp):
                if before:
                    durable.write(self.file, before.encode(), 0o400)
                raise FleetError(f"HAProxy did not take the change, and runs as before. Its log:\n{self.log(began)}")
        if self.store.read_disposable(Roster, roster.FILE) != wanted:
            self.store.write(wanted, roster.FILE, mode=0o400)
        for name in os.listdir(self.store.path(PARTS)):
            if self.store.path(PARTS, name) not in made.parts:
                durable.remove(self.store.path(PARTS, name))

    def ailments(self, members: Iterable[str]) -> dict[str, str]:
        """Why it sends no request to each of these members that gets none."""
        servers = csv.DictReader(self._ask("show stat -1 4 -1").splitlines())
        rows = {row["svname"]: row for row in servers if row["check_status"]}
        found = {name: rows.get(configuration.server_name(name)) for name in members}
        return {
            name: " ".join(filter(None, [row["check_desc"], row["last_chk"]])) if row else "it is not checked"
            for name, row in found.items()
            if not (row and row["status"].startswith("UP") and row["check_status"].endswith("L7OK"))
        }

    def log(self, since: float) -> str:
        return "\n".join(self.unit.log_tail(15, since))

    def _stale(self, files: dict[str, str]) -> dict[str, str]:
        return {path: text for path, text in files.items() if systemctl.text(path) != text}

    def _write(self, made: Configuration) -> None:
        """The parts are named by their content, so the one rename is the whole change."""
        durable.make_folder(self.store.path(PARTS), 0o700)
        trial = self.store.path(PARTS, FILE)
        for path, text in self._stale({**made.parts, trial: made.text}).items():
            durable.write(path, text.encode(), 0o400)
        checked = children.run([program() or "haproxy", "-c", "-f", trial], 60)
        if not checked.ok:
            raise FleetError(f"HAProxy refuses the new configuration, and nothing was changed:\n{tail(checked.output)}")
        os.rename(trial, self.file)
        durable.sync(self.store.folder)

    def _reload(self, stamp: str) -> bool:
        """HAProxy ignores the signal while it is still busy with the one before."""
        for __ in range(RELOAD_SECONDS // 2):
            self.unit.control("reload", 60)
            if processes.wait_until(lambda: self.stamp() == stamp, 2, 0.02):
                return True
        return False

    def _ask(self, command: str) -> str:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(10)
            channel.connect(os.path.join(self.run_folder, CONTROL))
            channel.sendall(f"{command}\n".encode())
            return b"".join(iter(lambda: channel.recv(1 << 16), b"")).decode(errors="replace")
        return ""
