"""A played fleet whose servers are objects in this process, so that a whole rollout takes a fraction of a second.

The stores, the files and all decisions are real. What stands in is below the supervisor and the HTTP client.
"""

import contextlib
import ipaddress
import itertools
import json
import time
from dataclasses import dataclass

from ansible_collections.fleetops.vllm.plugins.module_utils._base import detached, durable, ports, processes
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import client
from ansible_collections.fleetops.vllm.plugins.module_utils._launcher import draining, launcher_files
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import rehearsal
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import installs, node
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets
from ansible_collections.fleetops.vllm.plugins.module_utils._slot.slot import Slot
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import registry
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor.supervisor import Supervisor
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import runs

from tests.support.played_fleet import PlayedFleet

PIDS = itertools.count(5_000_000)  # above any real one


class Killed(BaseException):
    """The controller, and whatever it was doing on a node."""


@dataclass
class Server:
    process: processes.Process
    release: str
    version: str
    faults: list
    secrets: dict
    frozen: bool = False


def supervisor_for(fleet):
    class Simulated(Supervisor):
        @property
        def host(self):
            return fleet.by_port[self.server.port]

        def start(self, key):
            fleet.start(self.host)

        def stop(self):
            fleet.servers.pop(self.host, None)

        def main(self):
            return fleet.servers[self.host].process if self.host in fleet.servers else None

        def members(self):
            return [self.main()] if self.main() else []

        def still_runs(self, main):
            return main is not None and main == self.main()

        def log(self, since):
            return iter(())

        def log_tail(self, lines, since):
            return []

    return Simulated


class SimulatedFleet(PlayedFleet):
    def __init__(self, folder, count, monkeypatch):
        super().__init__(folder, count, monkeypatch)
        for number, host in enumerate(self.hosts.values()):
            host.port, host.variables = 8000 + number, {"vllm_checks": ["known_answer"], "vllm_preflight": False}
        self.by_port = {host.port: name for name, host in self.hosts.items()}
        self.servers, self.starts = {}, []  # the second has (host, version) for each start
        self.controller_skew = self.node_skew = 0
        self.is_on_node, self.live_runs, self.fuse = False, [], None
        clock, write, ask = time.time, durable.write, installs.Installs._ask
        answers, facts = {}, json.dumps(node.observe(host.python, host.env))
        probed = host.env["PYTHONPATH"]

        def remembered(finder, names):
            key = (finder.env["PYTHONPATH"], *names)
            return answers.get(key) or answers.setdefault(key, ask(finder, names))

        def fused_write(*arguments):
            self.burn()
            write(*arguments)

        def this_run(task_vars):
            return self.live_runs[-1]

        monkeypatch.setitem(registry.BY_NAME, "process", supervisor_for(self))
        for owner, name, value in (
            (time, "time", lambda: clock() + (self.node_skew if self.is_on_node else self.controller_skew)),
            (durable, "write", fused_write),
            (durable, "sync", lambda path: None),
            (detached, "run", lambda work, meanwhile=None: work()),
            (node, "observe", lambda python, env, *rest: json.loads(facts.replace(probed, env["PYTHONPATH"]))),
            (installs.Installs, "_ask", remembered),
            (rehearsal.Rehearsal, "try_python", lambda trial: None),
            (launcher_files, "install", lambda store, python: None),
            (draining, "drained", lambda *arguments: contextlib.nullcontext([])),
            (processes, "is_frozen", self.is_frozen),
            (ports, "listeners", self.listeners),
            (ports, "can_bind", lambda host, port: True),
            (ports, "refuse_strays", lambda host, port, ours: None),
            (client.Client, "send", lambda asker, request, timeout: self.answer(asker.port, request)),
            (runs, "this_run", this_run),
            (runs, "is_alive", lambda run: run.id in [each.id for each in self.live_runs]),
        ):
            monkeypatch.setattr(owner, name, value)

    def play(self, *arguments, **options):
        number = next(PIDS)
        self.live_runs.append(runs.Run(str(number), f"operator {number}", "here", number, 0))
        try:
            return super().play(*arguments, **options)
        finally:
            self.live_runs.pop()

    def killed(self, after, function, *arguments, **options):
        """Runs `function` until `after` writes, calls and hooks have passed. Returns whether that cut it short."""
        self.fuse = after
        try:
            function(*arguments, **options)
        except Killed:
            return True
        finally:
            self.fuse = None
        return False

    def die(self):
        raise Killed

    def burn(self):
        if self.fuse is not None:
            self.fuse -= 1
            if self.fuse < 0:
                self.die()

    def hook(self, host, word):
        self.burn()
        return super().hook(host, word)

    def on_node(self, *arguments):
        self.burn()
        self.is_on_node = True
        try:
            return super().on_node(*arguments)
        finally:
            self.is_on_node = False

    def slot(self, name):
        return Slot(Store(str(self.hosts[name].state)))

    def start(self, name):
        host, slot = self.hosts[name], self.slot(name)
        assert name not in self.servers, "two servers would share the port"
        version, secret_env = self.version_on_disk(name), secrets.load(slot.store)
        faults = [*(host.site / "vllm/faults.txt").read_text().split(), secret_env.get("FAKE_FAULTS")]
        self.starts.append((name, version))
        if "crash" not in faults:
            process = processes.Process(next(PIDS), 0, 0)
            self.servers[name] = Server(process, slot.service.release, version, faults, secret_env)
            note = {"release": slot.service.release, "root": str(host.site / "vllm")}
            (host.state / "run" / f"{process.pid}.json").write_text(json.dumps(note))
            (host.state / "run/started").touch()

    def versions(self):
        return [self.servers[name].version if self.answers(name) else None for name in self.hosts]

    def answers(self, name):
        return name in self.servers and not self.servers[name].frozen

    def is_frozen(self, process):
        return any(server.frozen for server in self.servers.values() if server.process == process)

    def listeners(self, host, port):
        return [ports.Listener(ipaddress.ip_address(host), "1")] * (self.by_port[port] in self.servers)

    def answer(self, port, request):
        name = self.by_port[port]
        if not self.answers(name):
            raise client.NoAnswer(f"{request['path']} got no answer")
        text = "!!!" if "nonsense" in self.servers[name].faults else " Paris"
        stream = {"events": [{"choices": [{}]}] * 2, "times": [0.1, 0.2], "done": True}
        return {"status": 200, "seconds": 0.2, "body": {"data": [{"id": "fake"}]}, "text": text, **stream}

    def stop(self):
        self.servers.clear()
