"""What the inventory says of all its hosts, whatever the limit: their addresses, and which form one server."""

from __future__ import annotations

import re
from typing import Any, Mapping

from ...module_utils._base.errors import FleetError


class Inventory:
    def __init__(self, task_vars: Mapping[str, Any]) -> None:
        self._hostvars, listed = task_vars["hostvars"], set(task_vars["groups"]["all"])
        # In the order of their first mention. That of the group `all` changes with the depth of a host's groups.
        self.hosts = [str(host) for host in self._hostvars if host in listed]

    def value(self, host: str, name: str, default: Any = None) -> Any:
        variables = self._hostvars[host]
        found = variables[name] if name in variables else None  # noqa: SIM401  # `get` would hide an undefined part
        if isinstance(found, str) and re.search(r"\{\{.*\}\}", found):  # which older Ansibles leave as it is
            raise FleetError(f"{name} of {host} uses a variable that the inventory does not define. Define it there.")
        return default if found is None or found == "" else found

    def address(self, host: str) -> str:
        """At which other machines reach that host's server."""
        return str(self.value(host, "vllm_address") or self.value(host, "ansible_host", host))

    def replica(self, name: object) -> list[str]:
        """Its hosts, by rank."""
        return [host for host in self.hosts if str(self.value(host, "vllm_replica", "")) == str(name)]

    def serves_http(self, host: str) -> bool:
        """Of a replica's hosts, only the first does."""
        name = self.value(host, "vllm_replica")
        return name is None or self.replica(name)[0] == host

    def rank(self, host: str, asked: Mapping[str, Any]) -> dict[str, Any] | None:
        """The fields of a RankRequest. `asked` has the host's own vllm_replica as `name`, and `port`."""
        name = asked["name"]
        if name is None or name == "":
            return None
        if isinstance(name, (bool, list, dict)):
            raise FleetError(f"vllm_replica is {name}. Give the hosts of one server the same name, such as 'a'.")
        hosts = self.replica(name)
        if host not in hosts:
            raise FleetError(
                "vllm_replica is set in a play or a role, where other hosts cannot see it. Set it in the inventory."
            )
        if len(hosts) == 1:
            return None
        port = str(self.value(hosts[0], "vllm_replica_port", asked["port"]))
        if not port.isdecimal():
            raise FleetError(f"vllm_replica_port is {port!r}. Give a number from 1 to 65534.")
        places = {"address": self.address(host), "head": self.address(hosts[0]), "port": int(port)}
        return {
            "replica": str(name),
            "hosts": hosts,
            "number": hosts.index(host),
            "parts": asked.get("parts"),
            **places,
        }
