"""One node under the public modules, as a user's own rollout calls them. They run in this process."""

import itertools
import time

from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets

from tests.support.fleet import Host, release_pack
from tests.support.player import action_plugin, run_module


def act(name, folder, check_mode=False, **args):
    if "secrets" in args:
        args["secrets"] = secrets.seal(args["secrets"])
    return action_plugin(name, folder, lambda module, given: run_module(module, given, check_mode)).act(args)


class Service(Host):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.key = None
        self.facts = None
        self._numbers = itertools.count(1)

    def act(self, name, **args):
        return act(name, self.folder, state_dir=str(self.state), **args)

    def pack(self, faults="", **keys):
        number = next(self._numbers)
        return release_pack(self.folder / "packs" / str(number) / "release", faults, str(number), **keys)

    def stage(self, *packs, server=None, checks=("default",), **args):
        self.facts = self.facts or self.act("node_info", python=self.python, env=self.env)["node"]
        described = {"model": str(self.model), "args": {}, "host": "127.0.0.1", "port": self.port, "name": "vllm"}
        described.update({"allow_unauthenticated": False, "manager": "process", "stop_timeout": 1, **(server or {})})
        inputs = {"node": self.facts, "env": self.env, "packs": list(packs), "checks": list(checks), **args}
        return self.act("stage", server=described, secrets={"api_key": self.key}, **inputs)

    def step(self, state, target, **args):
        args = {"label": f"deploy-{next(self._numbers)}", "time": time.time(), **args}
        return self.act("release", state=state, release=target["release"], secrets={"api_key": self.key}, **args)

    def prepare(self, staged):
        if "build" in staged["todo"]:
            self.act("build", release=staged["release"], kernels=[kernel["key"] for kernel in staged["kernels"]])
        return self.step("rehearsed", staged) if "rehearse" in staged["todo"] else None

    def start(self, staged, **args):
        self.prepare(staged)
        return self.step("started", staged, **args) if "start" in staged["todo"] else {"pid": None}

    def verify(self, **args):
        return self.act("health", **{"ready_timeout": 60, **args})

    def serve(self, staged, **args):
        pid = self.start(staged)["pid"]
        if "verify" in staged["todo"]:
            self.step("verified", staged, speed=self.verify(pid=pid, **args)["speed"])
            self.step("in_service", staged)
        return staged

    def deploy(self, *packs, **args):
        return self.serve(self.stage(*packs, **args))

    def revert(self, failed):
        return self.serve(self.step("last_good", failed))

    def status(self):
        return self.act("status_info", roots=[str(self.site / "vllm")])["status"]
