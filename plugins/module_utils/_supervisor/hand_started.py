"""Release zero's server, which the user started by hand."""

from __future__ import annotations

import os

from .._base import children, durable, ports, processes
from .._base.errors import FleetError
from .._base.processes import Process
from .process_group import Logged

# Not under vLLM's own name: a server that had no key must not come back with one.
KEY = "FLEETOPS_VLLM_API_KEY"


class HandStarted(Logged):
    """A server that was here before us. All that we know of it is the user's two commands, and its port."""

    runs_launcher = False

    def start(self, key: str | None) -> None:
        """The command may stay in the foreground or return, so only its failure tells us anything."""
        ports.wait_until_free(self.server.host, self.server.port, self.server.reuses_address)
        durable.remove(self._failure)
        env = {**os.environ, "FLEETOPS_VLLM_START": self.server.commands["start"], KEY: key or ""}
        self._spawn(["/bin/sh", "-c", '(eval "$FLEETOPS_VLLM_START") || : > "$0"', self._failure], env)

    @property
    def _failure(self) -> str:
        return self.store.path("logs", "start-failed")

    def still_runs(self, main: Process | None) -> bool:
        return not os.path.exists(self._failure)

    def stop(self) -> None:
        # Through a variable, or `pkill -f` would match the shell that runs it.
        env = {**os.environ, "FLEETOPS_VLLM_STOP": self.server.commands["stop"]}
        timeout = self.server.stop_timeout
        holders = ports.holders(self.server.host, self.server.port)
        servers = (each for each in holders if each.pid != 1 and b"vllm" in processes.read(each.pid, "cmdline"))
        family = processes.with_descendants(servers)
        finished = children.run(["/bin/sh", "-c", 'eval "$FLEETOPS_VLLM_STOP"'], timeout, env)
        # Its status alone says little: `kill` fails if the server is down already.
        if finished.status in (None, 126, 127) or not processes.wait_until(lambda: not self.is_running(), timeout):
            raise FleetError(
                f"vllm_legacy_stop did not stop the server on port {self.server.port}. Correct it. "
                f"It {finished.explain()}"
            )
        processes.end(lambda: family, timeout)  # its workers hold the GPUs, and a pattern for pkill misses them

    def is_running(self) -> bool:
        return bool(ports.listeners(self.server.host, self.server.port))

    def main(self) -> Process | None:
        return None

    def members(self) -> list[Process]:
        return []
