"""Addresses, and who listens on them."""

from __future__ import annotations

import errno
import ipaddress
import socket
import sys
from contextlib import suppress
from typing import Iterable, NamedTuple, Union

from . import processes
from .errors import FleetError

Address = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]
ESTABLISHED, LISTENING = "01", "0A"
LINGER_SECONDS = 90
_FREE_IT = (
    "Stop it, or choose another vllm_port. If it is a hand-started vLLM that this deploy should replace, "
    "set vllm_legacy_stop and vllm_legacy_start to the commands that stop and start it."
)


class Listener(NamedTuple):
    address: Address
    inode: str


def resolve(host: str) -> Address:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        try:
            return ipaddress.ip_address(socket.gethostbyname(host))
        except (OSError, UnicodeError) as error:
            raise FleetError(
                f"vllm_host {host!r} is no address, and this node cannot resolve it. Correct it."
            ) from error


def reachable(host: str) -> str:
    """The address at which the node itself finds a server that listens on `host`."""
    address = resolve(host)
    return str(address) if not address.is_unspecified else "127.0.0.1" if address.version == 4 else "::1"


def overlap(one: str, other: str) -> bool:
    """Whether servers on these two addresses would be in each other's way on one port."""
    addresses = resolve(one), resolve(other)
    return addresses[0] == addresses[1] or any(each.is_unspecified for each in addresses)


def listeners(host: str, port: int) -> list[Listener]:
    """The listening sockets on `port` that a client of `host` could reach, or that would be in a server's way."""
    wanted = resolve(host)
    found = [Listener(_address(row[1].partition(":")[0]), row[9]) for row in _sockets(port) if row[3] == LISTENING]
    return [each for each in found if wanted.is_unspecified or each.address.is_unspecified or each.address == wanted]


def every_listener() -> list[tuple[int, Listener]]:
    """Each with its port."""
    ends = [(*row[1].split(":"), row[9]) for row in _sockets(None) if row[3] == LISTENING]
    return [(int(port, 16), Listener(_address(address), inode)) for address, port, inode in ends]


def is_loopback(address: Address) -> bool:
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _sockets(port: int | None, pid: int | None = None) -> list[list[str]]:
    """The rows of the kernel's TCP tables whose near end is `port`, or all of them."""
    rows = []
    for table in ("tcp", "tcp6"):
        file = f"/proc/{pid or 'self'}/net/{table}"
        with suppress(FileNotFoundError, ProcessLookupError), open(file, encoding="ascii") as stream:
            rows += [row for row in map(str.split, stream) if port is None or row[1].endswith(f":{port:04X}")]
    return rows


def _address(hexadecimal: str) -> Address:
    words = (int(hexadecimal[index : index + 8], 16) for index in range(0, len(hexadecimal), 8))
    return ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))


def holders(host: str, port: int) -> list[processes.Process]:
    inodes = {listener.inode for listener in listeners(host, port)}
    return [process for process in processes.every() if inodes & processes.sockets(process.pid)]


def clients(port: int, pid: int | None = None) -> set[str]:
    """The far ends of the connections that are open to `port`: in our network, or in that of the process `pid`."""
    return {row[2] for row in _sockets(port, pid) if row[3] == ESTABLISHED}


def refuse_strays(host: str, port: int, ours: Iterable[processes.Process], advice: str = _FREE_IT) -> None:
    inodes = {listener.inode for listener in listeners(host, port)}
    for process in ours:
        inodes -= processes.sockets(process.pid)
    if inodes and inodes & {listener.inode for listener in listeners(host, port)}:  # unless it has just died
        names = [processes.describe(process.pid) for process in holders(host, port)]
        raise FleetError(
            f"Port {port} is held by {', '.join(names) or 'a process of another user'}, which is not this service. "
            + advice
        )


def can_bind(host: str, port: int, reuse: bool = True) -> bool:
    address = resolve(host)
    with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            probe.bind((str(address), port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise FleetError(
                    f"This node cannot listen on {host} port {port}: {error.strerror}. Correct vllm_host or vllm_port."
                ) from error
            return False
    return True


def wait_until_free(host: str, port: int, reuse: bool) -> None:
    """At boot the address may come late. Closing connections hold the port unless both servers set SO_REUSEADDR."""
    obstacle = ""

    def is_free() -> bool:
        nonlocal obstacle
        try:
            obstacle = "" if can_bind(host, port, reuse) else "It is busy."
        except FleetError as error:
            obstacle = str(error)
        return not obstacle

    if not processes.wait_until(is_free, LINGER_SECONDS, 0.2):
        raise OSError(f"Port {port} was not to be had within {LINGER_SECONDS} s. {obstacle}")
