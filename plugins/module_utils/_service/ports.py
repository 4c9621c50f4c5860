"""Addresses, and who listens on them."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import sys
from contextlib import suppress
from typing import Iterable, Mapping, NamedTuple, Union

from .._base.errors import FleetError
from . import processes, secrets
from .records import Server

Address = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]
LISTENING = "0A"
LINGER_SECONDS = 90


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


def refuse_exposure(server: Server, secret_env: Mapping[str, str]) -> None:
    if not (resolve(server["host"]).is_loopback or secret_env.get(secrets.API_KEY) or server["allow_unauthenticated"]):
        raise FleetError(
            f"The server would listen on {server['host']} without a key. Set vllm_api_key (in a container, "
            f"{secrets.API_KEY}), or set vllm_allow_unauthenticated if the network itself is trusted."
        )


def listeners(host: str, port: int) -> list[Listener]:
    """The listening sockets on `port` that a client of `host` could reach, or that would be in a server's way."""
    wanted, found = resolve(host), []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}", encoding="ascii") as stream:
            for row in map(str.split, stream):
                if row[3] == LISTENING and int(row[1].partition(":")[2], 16) == port:
                    found.append(Listener(_address(row[1].partition(":")[0]), row[9]))
    return [each for each in found if wanted.is_unspecified or each.address.is_unspecified or each.address == wanted]


def _address(hexadecimal: str) -> Address:
    words = (int(hexadecimal[index : index + 8], 16) for index in range(0, len(hexadecimal), 8))
    return ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))


def _sockets(pid: int) -> set[str]:
    inodes = set()
    with suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                inodes.add(os.readlink(f"/proc/{pid}/fd/{name}")[len("socket:[") : -1])
    return inodes


def refuse_strays(host: str, port: int, ours: Iterable[processes.Process]) -> None:
    inodes = {listener.inode for listener in listeners(host, port)}
    for process in ours:
        inodes -= _sockets(process.pid)
    inodes &= {listener.inode for listener in listeners(host, port)}  # not those of a server that has just died
    if inodes:
        holders = [processes.describe(each.pid) for each in processes.every() if inodes & _sockets(each.pid)]
        raise FleetError(
            f"Port {port} is held by {', '.join(holders) or 'a process of another user'}, which is not this service. "
            "Stop it, or choose another vllm_port. If it is a hand-started vLLM that this deploy should replace, "
            "set vllm_legacy_stop and vllm_legacy_start to the commands that stop and start it."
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


def wait_until_free(server: Server) -> None:
    """The previous server's closing connections keep a new one out for a minute, unless both set SO_REUSEADDR."""
    host, port = server["host"], server["port"]
    if not processes.wait_until(lambda: can_bind(host, port, server["reuses_address"]), LINGER_SECONDS, 0.2):
        raise OSError(errno.EADDRINUSE, f"Port {port} is still busy after {LINGER_SECONDS} s")
