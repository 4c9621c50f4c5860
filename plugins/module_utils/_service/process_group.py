"""The server as a detached, logged process group, for nodes without systemd."""

from __future__ import annotations

import os
import subprocess
import uuid
from contextlib import suppress
from typing import Iterator, Mapping, Sequence

from .._base import durable
from .._base.errors import FleetError
from . import processes
from .manager import Manager
from .processes import Process

INSTANCE = "FLEETOPS_VLLM_INSTANCE"
RECORD = "process.json"


class Logged(Manager):
    """A server that we spawn ourselves, with its output in a file."""

    @property
    def log_file(self) -> str:
        return self.store.path("logs", "server.log")

    def log(self, since: float) -> Iterator[str]:
        with suppress(FileNotFoundError), open(self.log_file, encoding="utf-8", errors="replace") as stream:
            yield from (line.rstrip("\n") for line in stream)

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        durable.make_folder(os.path.dirname(self.log_file), 0o700)
        with suppress(FileNotFoundError):
            os.rename(self.log_file, self.log_file + ".1")
        with open(self.log_file, "ab") as log:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd="/", start_new_session=True
            ).pid


class ProcessGroup(Logged):
    def check(self) -> None:
        if self.server["user"] and os.geteuid() != 0:
            raise FleetError(f"Running the server as {self.server['user']} needs root. Use become, or unset vllm_user.")

    def start(self) -> None:
        # The mark is on the disk before the process exists, so no crash leaves a server that we cannot find.
        record = {"instance": uuid.uuid4().hex, "main": None, "boot": _boot()}
        self.store.write(record, RECORD)
        launcher = [self.server["argv"][0], "-IS", self.store.path("launcher"), "serve"]
        pid = self._spawn(launcher, {INSTANCE: str(record["instance"])})
        self.store.write({**record, "main": processes.get(pid)}, RECORD)

    def stop(self) -> None:
        processes.end(self.members, self.server["stop_timeout"])
        durable.remove(self.store.path(RECORD))

    def main(self) -> Process | None:
        record = self.store.read(RECORD)
        if not (record and record["main"] and record["boot"] == _boot()):
            return None
        main = Process(*record["main"])
        return main if processes.get(main.pid) == main else None

    def members(self) -> list[Process]:
        """Processes with our mark in their environment, and the rest of their sessions. A bare pid proves nothing."""
        record = self.store.read(RECORD)
        if not record:
            return []
        mark, every, main = f"{INSTANCE}={record['instance']}\0".encode(), processes.every(), self.main()
        sessions = {each.session for each in every if each == main or mark in processes.read(each.pid, "environ")}
        return [each for each in every if each.session in sessions]


class Baked(ProcessGroup):
    """An image: the container platform runs the launcher."""

    def start(self) -> None:
        """There is nothing to start while an image is built."""


def _boot() -> str:
    with suppress(FileNotFoundError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as stream:
        return stream.read().strip()
    return ""
