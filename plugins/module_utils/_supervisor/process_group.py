"""A server that we spawn ourselves, for nodes without systemd: a detached process group with a log of bounded size."""

from __future__ import annotations

import glob
import inspect
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Iterator, List, Mapping, Optional, Sequence

from .._base import digests, durable, processes
from .._base.errors import FleetError, given
from .._base.processes import Process
from . import log_writer
from .supervisor import Supervisor

LIMIT = 32 << 20  # of each of the three files
TAIL_BYTES = 4 << 20


class Logged(Supervisor):
    @property
    def log_file(self) -> str:
        return self.store.path("logs", "server.log")

    def log(self, since: float) -> Iterator[bytes]:
        for path in (self.log_file + ".older", self.log_file):
            with suppress(FileNotFoundError), open(path, "rb") as stream:
                yield from digests.chunks(stream)

    def log_tail(self, lines: int, since: float) -> list[str]:
        end = b""
        for suffix in ("", ".older") if since else ("", ".older", ".1"):
            with suppress(FileNotFoundError), open(self.log_file + suffix, "rb") as stream:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - TAIL_BYTES + len(end)))
                end = stream.read(TAIL_BYTES - len(end)) + end
        if len(end) == TAIL_BYTES:  # half a line may hold half a secret, which nothing would blank
            end = end.partition(b"\n")[2]
        return end.decode(errors="replace").splitlines()[-lines:]

    def drop_logs(self) -> None:
        for path in glob.glob(glob.escape(self.log_file) + "*"):
            durable.remove(path)

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        durable.make_folder(os.path.dirname(self.log_file), 0o700)
        durable.remove(self.log_file + ".older")
        with suppress(FileNotFoundError):
            os.rename(self.log_file, self.log_file + ".1")
        writer = subprocess.Popen(
            [sys.executable, "-IS", "-c", inspect.getsource(log_writer), self.log_file, str(LIMIT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        with given(writer.stdin) as log, given(writer.stdout) as ready:
            ready.read()
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd="/", start_new_session=True
            ).pid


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
        launcher = [self.python, "-IS", self.store.path("launcher"), "serve"]
        main = processes.get(self._spawn(launcher, {INSTANCE: record.instance}))
        self.store.write(replace(record, main=list(main) if main else None), RECORD)

    def stop(self) -> None:
        processes.end(self.members, self.server.stop_timeout)
        self.remove_container()
        durable.remove(self.store.path(RECORD))

    def restart_hung(self, main: Process) -> None:
        """Nothing restarts a plain process, so the launcher does: without our mark, since stopping ends us too."""
        launcher = [self.python, "-IS", self.store.path("launcher"), "restart", str(main.pid)]
        subprocess.run(launcher, env={}, cwd="/", start_new_session=True, check=False)

    def has_started(self, pid: int) -> bool:
        record = self.store.read(Instance, RECORD)
        return bool(record and record.main and record.main[0] == pid)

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
        return [each for each in every if each.session in sessions] + self.in_container()


class Baked(ProcessGroup):
    """The container platform runs the launcher."""

    serves_here = False

    def start(self, key: str | None) -> None:
        """There is nothing to start while an image is built."""
