"""What the inventory says of routers and their members."""

from __future__ import annotations

import ipaddress
import re
from typing import Any, Mapping

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._engine import argv
from ...module_utils._router.settings import STATE_DIR
from ...module_utils._slot import secrets
from .._inputs import command as options
from .._inputs.inventory import Inventory

DEFAULT_PORT = 8000
DEFAULT_HOST = "127.0.0.1"


class Routing(Inventory):
    def known(self, router: str, host: str) -> str:
        if router not in self.hosts:
            raise FleetError(
                f"vllm_router_host of {host} is {router!r}, and the inventory has no such host. Give the router's "
                "inventory name."
            )
        return router

    def routers(self) -> list[str]:
        named = ((host, self.value(host, "vllm_router_host")) for host in self.hosts)
        return list(dict.fromkeys(self.known(str(router), host) for host, router in named if router is not None))

    def state_dir(self, router: str) -> str:
        return str(self.value(router, "vllm_router_state_dir", STATE_DIR))

    def naming(self, router: str) -> list[str]:
        return [host for host in self.hosts if str(self.value(host, "vllm_router_host", "")) == router]

    def members(self, router: str) -> dict[str, str]:
        """Their URLs."""
        urls = {host: self.url(host, router) for host in self.naming(router) if self.serves_http(host)}
        first = {url: host for host, url in reversed(urls.items())}
        refuse(
            f"Servers of the router on {router} share an address. Give each its own vllm_port or vllm_address:",
            (f"{first[url]} and {host} are both {url}." for host, url in urls.items() if first[url] != host),
        )
        return urls

    def url(self, host: str, router: str, listen: str | None = None, port: object = None) -> str:
        """Where `router` reaches the server. `listen` and `port` are the running server's, if they are known."""
        server = self._server(host)
        args = server["args"]
        if isinstance(args, Mapping) and argv.value_of(args, "ssl-certfile"):
            raise FleetError(
                f"{host} serves HTTPS, and the router speaks plain HTTP to its servers. Take ssl_certfile out of its "
                "flags, or use HAProxy in place of vllm_router_host."
            )
        bound = str(listen or server["host"])
        address = self.address(host)
        if _is_loopback(bound) and self._machine(host) == self._machine(router):
            address = bound
        elif _is_loopback(bound) and not (self.value(host, "vllm_address") or _is_loopback(address)):
            raise FleetError(
                f"{host} listens on {bound}, where the router on {router} cannot reach it. Set its vllm_host to "
                "0.0.0.0, with a vllm_api_key."
            )
        port = port or server["port"]
        if not (re.fullmatch(r"[0-9]+", str(port)) and 0 < int(str(port)) < 65536):
            raise FleetError(f"vllm_port of {host} is {port!r}. Give a number from 1 to 65535.")
        return f"http://{_authority(host, address)}:{int(str(port))}"

    def key(self, hosts: list[str]) -> dict[str, str]:
        """The keys that these servers share, sealed."""
        keys = {host: self._key(host) for host in hosts}
        others = [host for host in hosts if keys[host] != keys[hosts[0]]]
        if others:
            raise FleetError(
                f"{hosts[0]} and {others[0]} have different keys, and a router passes its clients' key on. Give all "
                "of its servers the same vllm_api_key."
            )
        return secrets.seal({"api_key": keys[hosts[0]]})

    def _server(self, host: str) -> Mapping[str, Any]:
        """Its host, port and flags, which vllm_command may give too."""
        defaults = {"host": DEFAULT_HOST, "port": DEFAULT_PORT, "args": {}}
        server = {name: self.value(host, f"vllm_{name}", default) for name, default in defaults.items()}
        try:
            return dict(
                options.for_stage({"command": self.value(host, "vllm_command"), "server": server}, ())["server"]
            )
        except FleetError as error:
            raise FleetError(f"{host}: {error}") from error

    def _key(self, host: str) -> list[str]:
        given = {"api_key": self.value(host, "vllm_api_key"), "env": self.value(host, "vllm_secret_env")}
        return secrets.keys(secrets.unseal(secrets.seal(given)))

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
        return f"[{ipaddress.IPv6Address(address)}]"
    except ValueError:
        raise FleetError(
            f"The address of {host} is {address!r}. Set its vllm_address to a name or an IP address, without a port."
        ) from None
