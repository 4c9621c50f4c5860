"""The door and the core, in units of our own. Every change is a reload, which closes no port and cuts no request."""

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
from .configuration import CONTROL, CORE, PARTS, Configuration, Text
from .roster import Member, Roster

FILE, CORE_FILE = "haproxy.cfg", "core.cfg"  # in the state folder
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


class Instance:
    """One HAProxy. `ties` are its unit's lines about the other."""

    def __init__(self, name: str, file: str, ties: str) -> None:
        self.name, self.file, self.ties = name, file, ties
        self.unit, self.run_folder = systemctl.Unit(name), os.path.join(RUN, name)

    def unit_files(self, stop_timeout: int) -> dict[str, str]:
        text = f"""{systemctl.HEADER}
[Unit]
Description=vLLM router
Wants=network-online.target
After=network-online.target
{self.ties}
RequiresMountsFor={os.path.dirname(self.file)}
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
        return {self.unit.file: text}

    def stamp(self) -> str | None:
        """Of the configuration that runs, if one does."""
        found = re.search(r"^description: (\w+)$", self.ask("show info"), re.MULTILINE | re.IGNORECASE)
        return found[1] if found else None

    def follow(self, stamp: str | None) -> bool:
        """Have it read its file, if it runs another. It ignores the signal while it is busy with the one before."""
        if self.stamp() in (None, stamp):
            return True
        for __ in range(RELOAD_SECONDS // 2):
            self.unit.control("reload", 60)
            if processes.wait_until(lambda: self.stamp() == stamp, 2, 0.02):
                return True
        return False

    def ask(self, command: str) -> str:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(10)
            channel.connect(os.path.join(self.run_folder, CONTROL))
            channel.sendall(f"{command}\n".encode())
            return b"".join(iter(lambda: channel.recv(1 << 16), b"")).decode(errors="replace")
        return ""


class HAProxy:
    def __init__(self, store: Store, name: str, script: str) -> None:
        self.store, self.name, self.script = store, name, script
        self.door = Instance(name, store.path(FILE), f"Wants={name}{CORE}.service\nAfter={name}{CORE}.service")
        self.core = Instance(name + CORE, store.path(CORE_FILE), f"PartOf={name}.service")
        self.instances = (self.door, self.core)

    @property
    def is_running(self) -> bool:
        return self.door.stamp() is not None

    def configuration(self, wanted: Roster) -> Configuration:
        if not accounts.exists(ACCOUNT):
            raise FleetError(f"This host has no account {ACCOUNT}. Install the distribution's package haproxy.")
        return Configuration(wanted, self.script, self.store.folder, self.door.run_folder, ACCOUNT)

    def is_current(self, wanted: Configuration) -> bool:
        texts = self._texts(wanted)
        is_written = not _stale({**wanted.parts, **{each.file: made.text for each, made in texts.items()}})
        return is_written and not (self.is_running and any(each.stamp() != made.stamp for each, made in texts.items()))

    def apply(self, wanted: Roster) -> None:
        """One that is not running gets it at its start. If this fails, all is as it was."""
        made = self.configuration(wanted)
        if not self.is_current(made):
            before = {each: (each.stamp(), systemctl.text(each.file)) for each in self.instances}
            self._write(made)
            if self.is_running and self.core.stamp() is None:
                self.core.unit.install(self.core.unit_files(wanted.settings.stop_timeout))
                self.core.unit.start()
            began = time.time()
            if not all(each.follow(text.stamp) for each, text in self._texts(made).items()):
                for each, (stamp, text) in before.items():
                    if text:
                        durable.write(each.file, text.encode(), 0o400)
                        each.follow(stamp or each.stamp())
                raise FleetError(f"HAProxy did not take the change, and runs as before. Its log:\n{self.log(began)}")
        if self.store.read_disposable(Roster, roster.FILE) != wanted:
            self.store.write(wanted, roster.FILE, mode=0o400)
        for name in os.listdir(self.store.path(PARTS)):
            if self.store.path(PARTS, name) not in made.parts:
                durable.remove(self.store.path(PARTS, name))

    def ailments(self, members: Iterable[str]) -> dict[str, str]:
        """Why it sends no request to each of these members that gets none."""
        servers = csv.DictReader(self.core.ask("show stat -1 4 -1").splitlines() if self.is_running else [])
        rows = {row["svname"]: row for row in servers if row["check_status"]}
        found = {name: rows.get(configuration.server_name(name)) for name in members}
        return {
            name: " ".join(filter(None, [row["check_desc"], row["last_chk"]])) if row else "it is not checked"
            for name, row in found.items()
            if not (row and row["status"].startswith("UP") and row["check_status"].endswith("L7OK"))
        }

    def log(self, since: float) -> str:
        return "\n".join(line for each in self.instances for line in each.unit.log_tail(10, since))

    def _texts(self, made: Configuration) -> dict[Instance, Text]:
        return {self.door: made.door, self.core: made.core}

    def _write(self, made: Configuration) -> None:
        """The parts are named by their content, so one rename is the whole change of each file."""
        durable.make_folder(self.store.path(PARTS), 0o700)
        texts = _stale({each.file: text.text for each, text in self._texts(made).items()})
        trials = {file: self.store.path(PARTS, os.path.basename(file)) for file in texts}
        for path, text in _stale({**made.parts, **{trials[file]: texts[file] for file in texts}}).items():
            durable.write(path, text.encode(), 0o400)
        for trial in trials.values():
            checked = children.run([program() or "haproxy", "-c", "-f", trial], 60)
            if not checked.ok:
                why = tail(checked.output)
                raise FleetError(f"HAProxy refuses the new configuration, and nothing was changed:\n{why}")
        for file, trial in trials.items():
            os.rename(trial, file)
        durable.sync(self.store.folder)


def _stale(files: dict[str, str]) -> dict[str, str]:
    return {path: text for path, text in files.items() if systemctl.text(path) != text}
