"""The server as a detached, logged process group, for nodes without systemd."""

from __future__ import annotations

import os
import subprocess
import uuid
from dataclasses import dataclass, replace
from typing import List, Optional

from .._base import durable, processes
from .._base.errors import FleetError
from .._base.processes import Process
from .logged import Logged

INSTANCE = "FLEETOPS_VLLM_INSTANCE"
RECORD = "process.json"


@dataclass(frozen=True)
class Instance:
    instance: str  # the mark in its environment
    main: Optional[List[int]]
    boot: str


class ProcessGroup(Logged):
    def check(self) -> None:
        if self.server.user and os.geteuid() != 0:
            raise FleetError(f"Running the server as {self.server.user} needs root. Use become, or unset vllm_user.")

    def start(self, key: str | None) -> None:
        # The mark is on the disk before the process exists, so no crash leaves a server that we cannot find.
        record = Instance(uuid.uuid4().hex, None, processes.boot_id())
        self.store.write(record, RECORD)
        launcher = [self.server.argv[0], "-IS", self.store.path("launcher"), "serve"]
        main = processes.get(self._spawn(launcher, {INSTANCE: record.instance}))
        self.store.write(replace(record, main=list(main) if main else None), RECORD)

    def stop(self) -> None:
        processes.end(self.members, self.server.stop_timeout)
        durable.remove(self.store.path(RECORD))

    def restart_hung(self, main: Process) -> None:
        """Nothing restarts a plain process, so the launcher does: without our mark, since stopping ends us too."""
        launcher = [self.server.argv[0], "-IS", self.store.path("launcher"), "restart", str(main.pid)]
        subprocess.run(launcher, env={}, cwd="/", start_new_session=True, check=False)

    def main(self) -> Process | None:
        record = self.store.read(Instance, RECORD)
        if not (record and record.main and record.boot == processes.boot_id()):
            return None
        main = Process(*record.main)
        return main if processes.get(main.pid) == main else None

    def members(self) -> list[Process]:
        """Processes with our mark in their environment, and the rest of their sessions. A bare pid proves nothing."""
        record = self.store.read(Instance, RECORD)
        if not record:
            return []
        mark, every, main = f"{INSTANCE}={record.instance}\0".encode(), processes.every(), self.main()
        sessions = {each.session for each in every if each == main or mark in processes.read(each.pid, "environ")}
        return [each for each in every if each.session in sessions]


class Image(ProcessGroup):
    """The container platform runs the launcher."""

    serves_here = False

    def start(self, key: str | None) -> None:
        """There is nothing to start while an image is built."""
