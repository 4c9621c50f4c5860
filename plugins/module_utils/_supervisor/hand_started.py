"""Release zero's server, which the user started by hand."""

from __future__ import annotations

import json
import os
import re
import shlex
from contextlib import suppress
from typing import Any

from .._base import children, durable, paths, ports, processes
from .._base.errors import FleetError
from .._base.processes import Process
from .._records.release import Server
from . import systemctl
from .containers import NAMES, Engine
from .process_group import Logged

# Not under vLLM's own name: a server that had no key must not come back with one.
KEY = "FLEETOPS_VLLM_API_KEY"
_MANAGERS = ("PODMAN_SYSTEMD_UNIT", "io.kubernetes.pod.name", "com.docker.swarm.service.name")  # labels
_STARTS = re.compile(r"\b(docker|podman)(-compose)?\s(.*\s)?(run|start|restart|up)\b|/conmon\s")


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
        family = processes.with_descendants(filter(_is_vllm, ports.holders(self.server.host, self.server.port)))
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


def container_commands(engine: Engine, host: str, port: int, stop_timeout: int) -> dict[str, str] | None:
    """`stop` and `start` for the user's container of vLLM that has this port. It is never deleted."""
    found = _container_at(engine, host, port)
    if found is None:
        return None
    settings, run = found["HostConfig"], shlex.quote(engine.program)
    policy = settings["RestartPolicy"]["Name"]
    # Such a one would come back at the next boot, and take the port and the GPUs.
    returns = policy == "always" or (policy == "unless-stopped" and engine.name == "podman")
    obstacle = None
    if settings["AutoRemove"]:
        obstacle = "It was started with --rm, so a stop would delete it, and a failed deploy could not bring it back"
    elif labels := [label for label in _MANAGERS if label in (found["Config"]["Labels"] or {})]:
        obstacle = f"It has the label {labels[0]}, so something else would start it again"
    elif unit := _unit_that_runs(found):
        obstacle = f"The unit {unit} runs it, and would start it again"
    elif returns and "--restart" not in engine.output("update", "--help"):
        obstacle = f"It has --restart={policy}, which this {engine.name} cannot turn off"
    if obstacle:
        raise FleetError(
            f"The container {found['Name'].lstrip('/')} has port {port}. {obstacle}. Nothing was stopped. Stop it "
            "yourself, or set vllm_legacy_stop and vllm_legacy_start to commands that keep it down and run it again."
        )
    stop, start = f"{run} stop -t {stop_timeout} {found['Id']}", f"{run} start {found['Id']}"
    if returns:
        stop = f"{run} update --restart=no {found['Id']} && {stop}"
        start = f"{run} update --restart={policy} {found['Id']}; {start}"
    return {"stop": stop, "start": start}


def behind(server: Server) -> tuple[int, int] | None:
    """The port in a container to which a hand-started server's is published, and a process there.

    The kernel passes its connections on, so the node's own tables do not list them.
    """
    host, port = server.host, server.port
    if not server.commands or any(map(_is_vllm, ports.holders(host, port))):
        return None
    for name in NAMES:
        with suppress(FleetError):  # the node lacks that engine
            found = _container_at(Engine.find(name), host, port)
            if found and (inner := _published(found, host, port)):
                return inner, found["State"]["Pid"]
    return None


def _container_at(engine: Engine, host: str, port: int) -> dict[str, Any] | None:
    """One that runs vLLM, and publishes the port or holds it on the node's own network."""
    running = engine.output("ps", "--quiet").split() if ports.listeners(host, port) else []
    for container in json.loads(engine.output("container", "inspect", *running)) if running else []:
        first = processes.get(container["State"]["Pid"])
        family = processes.with_descendants([first] if first else [])
        has_port = _published(container, host, port) or not set(family).isdisjoint(ports.holders(host, port))
        if has_port and any(map(_is_vllm, family)):
            return dict(container)
    return None


def _published(container: dict[str, Any], host: str, port: int) -> int | None:
    for inner, outer in (container["NetworkSettings"]["Ports"] or {}).items():
        if any(
            each["HostPort"] == str(port) and ports.overlap(each["HostIp"] or "0.0.0.0", host) for each in outer or []
        ):
            return int(inner.partition("/")[0])
    return None


def _is_vllm(process: Process) -> bool:
    """Podman's conmon holds a published port, and its command has the container's name."""
    command = processes.read(process.pid, "cmdline")
    return process.pid != 1 and b"vllm" in command and os.path.basename(command.partition(b"\0")[0]) != b"conmon"


def _unit_that_runs(container: dict[str, Any]) -> str | None:
    """A service of systemd's that has started it. Neither engine notes that, so the units' commands are read."""
    labels = container["Config"]["Labels"] or {}
    names = {container["Name"].lstrip("/"), container["Id"], container["Id"][:12], container["Config"]["Image"]}
    project = labels.get("com.docker.compose.project.working_dir")
    for unit, folder, command in systemctl.commands() if systemctl.is_running() else ():
        words = re.findall(r"[^\s='\";]+", command)
        is_composed = project and any(paths.is_within(each, project) for each in (folder, *words))
        if _STARTS.search(command) and (names.intersection(words) or is_composed):
            return unit
    return None
