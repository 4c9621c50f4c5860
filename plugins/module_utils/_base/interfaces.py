"""Which of the node's network interfaces has an address."""

from __future__ import annotations

import array
import fcntl
import socket
import struct

from .errors import FleetError

SIOCGIFCONF, MOST = 0x8912, 4096
_ENTRY = struct.Struct("16s4x4s16x")  # a 64-bit `struct ifreq`: the name, and the address within its sockaddr_in


def _listed() -> dict[str, str]:
    """The interface of each IPv4 address."""
    table = array.array("B", bytes(MOST * _ENTRY.size))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        size, __ = struct.unpack(
            "iP", fcntl.ioctl(probe, SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0]))
        )
    entries = _ENTRY.iter_unpack(table.tobytes()[:size])
    return {socket.inet_ntoa(address): name.partition(b"\0")[0].decode().partition(":")[0] for name, address in entries}


def find(name: str) -> tuple[str, str]:
    """The address that `name` stands for, and its interface."""
    listed = _listed()
    advice = f"Set vllm_address to the one at which the other ranks reach it. It has {', '.join(listed)}."
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        raise FleetError(f"This node finds no IPv4 address for {name!r}. {advice}") from error
    if address != name and address.startswith("127."):  # as Debian has it for a machine's own name
        raise FleetError(f"On this node, {name} stands for the loopback address {address}. {advice}")
    if address not in listed:
        raise FleetError(f"{address} is no address of this node. {advice}")
    return address, listed[address]
