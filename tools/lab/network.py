"""A private bridge, and a network namespace for each node. Nodes have no route to anywhere else."""

from __future__ import annotations

import json
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, Iterable

from ..commands import ToolError, exclusive, output, succeeds
from ..layout import CHECKOUT
from .names import BRIDGE, LAB_ID, Node

POOLS = (IPv4Network("10.213.0.0/16"), IPv4Network("172.29.0.0/16"), IPv4Network("192.168.128.0/17"))
NAMESPACES = Path("/run/netns")


def _show(*what: str) -> Any:
    return json.loads(output("ip", "-json", *what) or "[]")


def _links() -> list[str]:
    return [link["ifname"] for link in _show("link", "show")]


def _taken() -> list[IPv4Network]:
    """Every range that the host routes in any table, or has an address or a gateway in."""
    routes = _show("-4", "route", "show", "table", "all")
    ranges = [route[key] for route in routes for key in ("dst", "gateway") if route.get(key, "default") != "default"]
    for link in _show("-4", "address", "show"):
        ranges += [f"{address['local']}/{address['prefixlen']}" for address in link.get("addr_info", [])]
    return [IPv4Network(text, strict=False) for text in ranges]


def free_subnet(taken: Iterable[IPv4Network]) -> IPv4Network:
    # A VPN spells its default route as two halves of the address space.
    specific = [network for network in taken if network.prefixlen > 1]
    for pool in POOLS:
        for candidate in pool.subnets(new_prefix=24):
            if not any(candidate.overlaps(network) for network in specific):
                return candidate
    raise ToolError(f"This host already routes all of {', '.join(map(str, POOLS))}. The lab needs one free /24 there.")


def subnet() -> IPv4Network | None:
    """The range of this checkout's bridge, if that is up."""
    for link in _show("-4", "address", "show", "up"):
        if link.get("ifname") == BRIDGE:
            address = link["addr_info"][0]
            return IPv4Network(f"{address['local']}/{address['prefixlen']}", strict=False)
    return None


def bytes_sent() -> int:
    """By this host to all nodes. What they send each other does not count."""
    return int(_show("-statistics", "link", "show", BRIDGE)[0]["stats64"]["tx"]["bytes"])


def _mac(number: int) -> str:
    """Fixed, so that neighbours' ARP entries stay right when a node reboots."""
    return f"02:{LAB_ID[0:2]}:{LAB_ID[2:4]}:{LAB_ID[4:6]}:{LAB_ID[6:8]}:{number:02x}"


def create() -> IPv4Network:
    with exclusive(Path("/run/fleetops-lab.lock"), "another lab to choose its addresses"):
        chosen = free_subnet(_taken())
        output("ip", "link", "add", BRIDGE, "address", _mac(0), "type", "bridge")
        output("ip", "link", "set", BRIDGE, "alias", f"the lab of {CHECKOUT}"[:200], "up")
        output("ip", "address", "add", f"{chosen[1]}/{chosen.prefixlen}", "dev", BRIDGE)
    return chosen


def attach(node: Node, network: IPv4Network) -> None:
    """Called in the node's own mount namespace, so that the network namespace ends with the node."""
    output("ip", "netns", "add", node.machine)
    peer = ("peer", "name", "eth0", "address", _mac(node.number), "netns", node.machine)
    output("ip", "link", "add", node.link, "master", BRIDGE, "up", "type", "veth", *peer)
    inside = ("ip", "-netns", node.machine)
    output(*inside, "address", "add", f"{node.address(network)}/{network.prefixlen}", "dev", "eth0")
    output(*inside, "link", "set", "eth0", "up")
    output(*inside, "link", "set", "lo", "up")


def set_cable(node: Node, plugged: bool) -> None:
    output("ip", "link", "set", node.link, "up" if plugged else "down")


def _delete_link(name: str) -> None:
    # The kernel also deletes a veth by itself, some time after its namespace.
    if not succeeds("ip", "link", "delete", name) and name in _links():
        output("ip", "link", "delete", name)


def detach(node: Node) -> None:
    _delete_link(node.link)


def destroy() -> None:
    for name in _links():
        if name.startswith(BRIDGE):
            _delete_link(name)
