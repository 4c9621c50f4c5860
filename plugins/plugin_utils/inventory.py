"""What the inventory says of other hosts: their addresses, and which of them form one server."""

from __future__ import annotations

from typing import Any, Mapping

from ..module_utils._base.errors import FleetError

Variables = Mapping[str, Any]


def address(task_vars: Variables, host: str) -> str:
    """At which other machines reach that host's server."""
    variables = task_vars["hostvars"][host]
    return str(variables.get("vllm_address") or variables.get("ansible_host") or host)


def replica_of(task_vars: Variables, host: str) -> str:
    name = task_vars["hostvars"][host].get("vllm_replica")
    return "" if name is None else str(name)


def rank(task_vars: Variables, host: str, asked: Mapping[str, Any]) -> dict[str, Any] | None:
    """The fields of a RankRequest. `asked` has the host's own vllm_replica as `name`, and `port`."""
    name = "" if asked["name"] is None else str(asked["name"])
    if not name:
        return None
    if isinstance(asked["name"], (bool, list, dict)):
        raise FleetError(f"vllm_replica is {name}. Give the hosts of one server the same name, such as 'a'.")
    hosts = [str(each) for each in task_vars["groups"]["all"] if replica_of(task_vars, each) == name]
    if host not in hosts:
        raise FleetError(
            "vllm_replica is set in a play or a role, where other hosts cannot see it. Set it in the inventory."
        )
    if len(hosts) == 1:
        return None
    port = str(task_vars["hostvars"][hosts[0]].get("vllm_replica_port", asked["port"]))
    if not port.isdecimal():
        raise FleetError(f"vllm_replica_port is {port!r}. Give a number from 1 to 65534.")
    places = {"address": address(task_vars, host), "head": address(task_vars, hosts[0]), "port": int(port)}
    return {"replica": name, "hosts": hosts, "number": hosts.index(host), "parts": asked.get("parts"), **places}
