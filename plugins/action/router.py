# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping

from ansible.errors import AnsibleError

from ..module_utils._base.errors import FleetError
from ..module_utils._router.membership import Move
from ..module_utils._router.roster import TLS, Member, Running, Settings
from ..module_utils._router.service import Order, Outcome
from ..module_utils._slot import secrets
from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs.variables import Unreadable
from ..plugin_utils._router import certificates
from ..plugin_utils._router.members import Routing

SCRIPT = Path(__file__).resolve().parents[2] / "files" / "route.lua"


class ActionModule(NodeAction):
    module = "router"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        self.inventory = Routing(self.task_vars)
        steps: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
            "find": self._find,
            "check": self._check,
            "present": self._install,
            "absent": self._remove,
            "locate": self._locate,
            "take_out": self._move,
            "put_back": self._move,
        }
        if args.get("step") not in steps:
            raise FleetError(f"`step` is {args.get('step')!r}. Give one of {', '.join(steps)}.")
        return steps[args["step"]](args)

    def _failing(self, result: dict[str, Any]) -> dict[str, Any]:
        """The router's playbook has no report. Where a server cannot be located, a later task says so."""
        if not self.task_vars.get("vllm_router_says_failures") or self._task.args.get("step") == "locate":
            return super()._failing(result)
        self.say(result["msg"], color="red")
        self._task._ds = None  # type: ignore[attr-defined]
        return {"failed": True, "msg": "The lines above say why."}

    def _find(self, args: dict[str, Any]) -> dict[str, Any]:
        routers = self.inventory.routers()
        if not routers:
            raise FleetError("No host names a router. Set vllm_router_host for the servers, to the router's host.")
        if not set(routers) & set(self.task_vars["ansible_play_hosts_all"]):
            raise FleetError(f"The run's limit leaves out every router. Add {' or '.join(routers)} to it.")
        return {"changed": False, "routers": routers}

    def _check(self, args: dict[str, Any]) -> dict[str, Any]:
        members = self.inventory.members(self.host)
        lacks_haproxy = self._order("check", members).get("lacks_haproxy", False)
        secured = [name for name, member in members.items() if member.is_secured]
        return {"changed": False, "lacks_haproxy": lacks_haproxy, "secured": secured}

    def _install(self, args: dict[str, Any]) -> dict[str, Any]:
        members = self.inventory.members(self.host)
        for located in args.get("servers", []):
            running = _running(located)
            if running and running.certificates:
                name = located["item"]
                members[name] = Member(members[name].url, trust=certificates.trust(running.certificates, name))
        result = self._order("present", members)
        outcome = codec.decode(Outcome, {**result, "warnings": []})  # those are Ansible's own objects by now
        if outcome.members:
            states = ", ".join(f"{name} {state}" for name, state in outcome.members.items())
            place = f"{self.variables['vllm_router_listen']}:{self.variables['vllm_router_port']}"
            self.say(f"the router {'started' if outcome.restarted else 'runs'} on {place}: {states}")
        if outcome.proved:
            self.say(f"verified: {', '.join(outcome.proved)}")
        return result

    def _order(self, step: str, members: dict[str, Member]) -> dict[str, Any]:
        if not members:
            raise FleetError(f"No server names {self.host} as its router. Set vllm_router_host in the inventory.")
        if self.variables["vllm_router_state_dir"] != self.inventory.state_dir(self.host):
            raise FleetError("Set vllm_router_state_dir in the inventory: a rollout looks there to find the router.")
        ranks = [host for host in self.inventory.naming(self.host) if host not in members]
        settings, timeout = self.variables.record(Settings, "router_"), self.variables["vllm_router_member_timeout"]
        order = Order(self.host, settings, members, ranks, timeout)
        return self._tell(self.host, step, order, self.inventory.keys(members), self._certificate())

    def _certificate(self) -> str:
        names = ("vllm_router_certificate", "vllm_router_private_key")
        if not any(self.variables[name] for name in names):
            return ""
        certificate, private_key = map(self._file, names)
        return certificates.with_key(certificate.decode(errors="replace"), private_key)

    def _file(self, variable: str) -> bytes:
        """It may be in a vault."""
        if (
            not self.variables[variable] or "\n" in self.variables[variable]
        ):  # that would be a key itself, and is not shown
            raise FleetError(f"TLS needs {variable} too, as the path of a file on the controller. Set it.")
        try:
            return Path(self._loader.get_real_file(self.find(self.variables[variable]))).read_bytes()
        except (AnsibleError, FleetError, OSError) as error:
            raise FleetError(f"{variable} cannot be read: {error}") from error
        finally:
            self._loader.cleanup_all_tmp_files()

    def _remove(self, args: dict[str, Any]) -> dict[str, Any]:
        order = codec.encode(Order(self.host, self.variables.record(Settings, "router_")))
        return self.call({"state_dir": self.variables["vllm_router_state_dir"], "step": "absent", "call": order})

    def _locate(self, args: dict[str, Any]) -> dict[str, Any]:
        """On the server's host. After a revert or a rollback, its port and its rank are not the inventory's."""
        variables = self.variables.of(args["server"]) if args.get("server") else self.variables
        return self.call({"state_dir": variables["vllm_state_dir"], "step": "locate"})

    def _move(self, args: dict[str, Any]) -> dict[str, Any]:
        """For the server's host, and delegated to its router."""
        server, router = self.host, self.inventory.known(self.variables["vllm_router_host"], self.host)
        running = _running(args.get("servers", [{}])[0])
        is_member = running or self.inventory.serves_http(server)
        if not is_member and args["step"] == "put_back":
            return {"changed": False, "msg": "Only the head of a replica is a member of the router."}
        member = self.inventory.member(server, router, running) if is_member else Member(None)
        stays_out = self.task_vars.get("vllm_outcome", {}).get("stays_out", False)  # as a rollout's last step says
        move = Move(router, server, member, self.variables.of(router)["vllm_router_member_timeout"], stays_out)
        keys: list[str] = []
        with suppress(Unreadable):  # some playbooks run without the vault, and the router then keeps its keys
            keys = secrets.keys(secrets.unseal(self.variables.sealed()))
        self.host = router  # which a lost connection names
        result = self._tell(router, args["step"], move, keys)
        if result.pop("has_other_keys", False):
            in_use = [*keys, *self.inventory.keys(self.inventory.naming(router))]
            result["changed"] |= self._tell(router, "keep_keys", move, in_use)["changed"]
        self.host = server
        if not self.check_mode:
            self.say(result["msg"])
        return result

    def _tell(self, router: str, step: str, call: object, keys: list[str], certificate: str = "") -> dict[str, Any]:
        sealed = secrets.seal({"api_key": keys, "env": {TLS: certificate}})
        options = {"state_dir": self.inventory.state_dir(router), "secrets": sealed, "step": step}
        return self.call({**options, "call": codec.encode(call), "script": SCRIPT.read_text("utf-8")})


def _running(located: Mapping[str, Any]) -> Running | None:
    return codec.decode(Running, located["running"]) if located.get("running") else None
