# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from ansible.module_utils.common.validation import check_type_bool, check_type_int

from ..module_utils._base.errors import FleetError
from ..module_utils._router.membership import Move
from ..module_utils._router.service import Order
from ..module_utils._router.settings import Settings
from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._router.members import Routing
from ..plugin_utils._supply import runtimes

LOCK = Path(__file__).resolve().parents[2] / "files" / "vllm-router.lock"
TIMEOUT = 60


class ActionModule(NodeAction):
    module = "router"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        self.inventory = Routing(self.task_vars)
        steps: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
            "find": self._find,
            "present": self._install,
            "absent": self._remove,
            "locate": self._locate,
            "take_out": self._move,
            "put_back": self._move,
        }
        if args.get("step") not in steps:
            raise FleetError(f"`step` is {args.get('step')!r}. Give one of {', '.join(steps)}.")
        return steps[args["step"]](args)

    def _find(self, args: dict[str, Any]) -> dict[str, Any]:
        routers = self.inventory.routers()
        if not routers:
            raise FleetError("No host names a router. Set vllm_router_host for the servers, to the router's host.")
        if not set(routers) & set(self.task_vars["ansible_play_hosts_all"]):
            raise FleetError(f"The run's limit leaves out every router. Add {' or '.join(routers)} to it.")
        return {"changed": False, "routers": routers}

    def _install(self, args: dict[str, Any]) -> dict[str, Any]:
        given, members = args["settings"], self.inventory.members(self.host)
        if not members:
            raise FleetError(f"No server names {self.host} as its router. Set vllm_router_host in the inventory.")
        if given["state_dir"] != self.inventory.state_dir(self.host):
            raise FleetError("Set vllm_router_state_dir in the inventory: a rollout looks there to find the router.")
        wanted = {"lock": str(LOCK), **(given["runtime"] or {})}
        runtime = runtimes.read(self, wanted, "vllm_router_runtime", "vllm-router")
        options = {"state_dir": given["state_dir"], "secrets": self.inventory.key(list(members))}
        ranks = [host for host in self.inventory.naming(self.host) if host not in members]
        order = codec.encode(Order(self.host, _settings(given), members, ranks, self._timeout(self.host)))
        self.call({**options, "step": "check", "call": order})
        python = runtimes.provide(self, runtime, given, bool(self._task.check_mode))["python"]
        result = self.call({**options, "step": "present", "call": {**order, "python": python}})
        if "members" in result:
            states = ", ".join(f"{name} {state}" for name, state in result["members"].items())
            verb = "started" if result["restarted"] else "runs"
            self.say(f"the router {verb} on {given['listen']}:{given['port']}: {states}")
            if result["proved"]:
                self.say(f"verified: {', '.join(result['proved'])}")
        return result

    def _remove(self, args: dict[str, Any]) -> dict[str, Any]:
        order = Order(self.host, _settings(args["settings"]), {}, [], 0)
        return self.call({"state_dir": args["settings"]["state_dir"], "step": "absent", "call": codec.encode(order)})

    def _locate(self, args: dict[str, Any]) -> dict[str, Any]:
        """On the server's host. After a revert or a rollback, its port and its rank are not the inventory's."""
        options = {"state_dir": args["state_dir"]} if args.get("state_dir") else {}
        target = self.call({**options, "step": "locate"})["target"]
        return {"changed": False, "server": {"listen": target["address"], "port": target["port"]} if target else {}}

    def _move(self, args: dict[str, Any]) -> dict[str, Any]:
        """For the server's host, and delegated to its router."""
        server, router = self.host, self.inventory.known(str(self.task_vars["vllm_router_host"]), self.host)
        running = args.get("server", {})
        url = self.inventory.url(server, router, **running) if running or self.inventory.serves_http(server) else None
        if url is None and args["step"] == "put_back":
            return {"changed": False, "msg": "Only the head of a replica is a member of the router."}
        move = codec.encode(Move(router, server, url, self._timeout(router)))
        self.host = router  # which a lost connection names
        result = self.call({"state_dir": self.inventory.state_dir(router), "step": args["step"], "call": move})
        self.host = server
        if not self._task.check_mode:
            self.say(result["msg"])
        return result

    def _timeout(self, router: str) -> float:
        given = self.inventory.value(router, "vllm_router_member_timeout", TIMEOUT)
        try:
            return float(given)
        except (TypeError, ValueError):
            raise FleetError(
                f"vllm_router_member_timeout of {router} is {given!r}. Give a number of seconds."
            ) from None


def _settings(given: dict[str, Any]) -> Settings:
    """They have been checked, but a number from the command line is still text."""
    kinds: dict[str, Callable[[Any], Any]] = {"str": str, "int": check_type_int, "bool": check_type_bool}
    return Settings(**{name: kinds[kind](given[name]) for name, kind in Settings.__annotations__.items()})
