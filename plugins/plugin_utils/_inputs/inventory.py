"""What the inventory says of all its hosts, whatever the limit: their addresses, and which form one server."""

from __future__ import annotations

from typing import Any, Mapping

from .variables import Variables


class Inventory:
    def __init__(self, task_vars: Mapping[str, Any]) -> None:
        hostvars, listed = task_vars["hostvars"], set(task_vars["groups"]["all"])
        # In the order of their first mention. That of the group `all` changes with the depth of a host's groups.
        self.hosts = [str(host) for host in hostvars if host in listed]
        self.of = Variables(task_vars).of

    def value(self, host: str, name: str, default: Any = None) -> Any:
        """Of one of Ansible's own variables."""
        return self.of(host).foreign(name) or default

    def address(self, host: str) -> str:
        """At which other machines reach that host's server."""
        return str(self.of(host)["vllm_address"] or self.value(host, "ansible_host", host))

    def replica(self, name: str) -> list[str]:
        """Its hosts, by rank."""
        return [host for host in self.hosts if self.of(host)["vllm_replica"] == name]

    def serves_http(self, host: str) -> bool:
        """Of a replica's hosts, only the first does."""
        name = self.of(host)["vllm_replica"]
        return name is None or self.replica(name)[0] == host
