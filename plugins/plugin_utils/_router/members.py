"""What the inventory says of routers and their members."""

from __future__ import annotations

import ipaddress
import re
from typing import Iterable

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._engine import argv
from ...module_utils._router.roster import Member, Running
from ...module_utils._slot import secrets
from .._inputs.inventory import Inventory
from . import certificates


class Routing(Inventory):
    def known(self, router: str, host: str) -> str:
        if router not in self.hosts:
            raise FleetError(
                f"vllm_router_host of {host} is {router!r}, and the inventory has no such host. Give the router's "
                "inventory name."
            )
        return router

    def routers(self) -> list[str]:
        named = ((host, self.of(host)["vllm_router_host"]) for host in self.hosts)
        return list(dict.fromkeys(self.known(str(router), host) for host, router in named if router is not None))

    def state_dir(self, router: str) -> str:
        return str(self.of(router)["vllm_router_state_dir"])

    def naming(self, router: str) -> list[str]:
        return [host for host in self.hosts if self.of(host)["vllm_router_host"] == router]

    def members(self, router: str) -> dict[str, Member]:
        members = {host: self.member(host, router) for host in self.naming(router) if self.serves_http(host)}
        first = {member.url: host for host, member in reversed(members.items())}
        refuse(
            f"Servers of the router on {router} share an address. Give each its own vllm_port or vllm_address:",
            (f"{first[it.url]} and {host} are both {it.url}." for host, it in members.items() if first[it.url] != host),
        )
        return members

    def member(self, host: str, router: str, running: Running | None = None) -> Member:
        """Where `router` reaches the server that runs, or else the one that the inventory describes."""
        if running:
            bound, port, is_secured = running.listen, running.port, bool(running.certificates)
        else:
            given = self.of(host)
            try:
                bound, port, flags = given["vllm_host"], given["vllm_port"], given["vllm_args"]
            except FleetError as error:
                raise FleetError(f"{host}: {error}") from error
            is_secured = bool(argv.value_of(flags, "ssl-certfile"))
        address = self.address(host)
        if _is_loopback(bound) and self._machine(host) == self._machine(router):
            address = bound
        elif _is_loopback(bound) and not (self.of(host)["vllm_address"] or _is_loopback(address)):
            raise FleetError(
                f"{host} listens on {bound}, where the router on {router} cannot reach it. Set its vllm_host to "
                "0.0.0.0, with a vllm_api_key."
            )
        trust = certificates.trust(running.certificates, host) if running and is_secured else None
        return Member(f"http{'s' * is_secured}://{_authority(host, address)}:{port}", trust=trust)

    def keys(self, hosts: Iterable[str]) -> list[str]:
        """Those that any of these servers has."""
        return sorted({key for host in hosts for key in secrets.keys(secrets.unseal(self.of(host).sealed()))})

    def _machine(self, host: str) -> str:
        is_local = self.value(host, "ansible_connection") in ("local", "ansible.builtin.local")
        return "" if is_local else str(self.value(host, "ansible_host", host))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _authority(host: str, address: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", address):
        return address
    try:
        return f"[{ipaddress.IPv6Address(address.replace('%', '/'))}]"  # a zone could be any text
    except ValueError:
        raise FleetError(
            f"The address of {host} is {address!r}. Set its vllm_address to a name or an IP address, without a port."
        ) from None
