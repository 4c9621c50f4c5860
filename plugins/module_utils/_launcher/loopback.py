"""Runs in a server of one machine, and keeps the ports between its workers on loopback. It imports nothing of ours.

No key guards those ports, and what arrives on some of them is unpickled. Gloo and NCCL choose an interface by
themselves, and torch's store listens on all of them whatever address it is given.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import sys
from typing import Any, Mapping

_STORES_ARGUMENTS = ("host_name", "port", "world_size", "is_master")


def is_wanted(env: Mapping[str, str]) -> bool:
    """A server that spans machines has no VLLM_HOST_IP, or one that the others can reach."""
    return _is_loopback(env.get("VLLM_HOST_IP", ""))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def choose_interfaces() -> None:
    """Also over a setting that is meant for the fleet's larger servers."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def _listener(host: str, port: int) -> socket.socket | None:
    """None if the port is taken: by a store of this process that torch will share, or else torch says so."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None


def confine_store() -> None:
    """Call it once torch.distributed has its TCPStore. From torch 2.1, that takes a socket to listen on."""
    kind = sys.modules["torch.distributed"].TCPStore
    original = kind.__init__

    def begin(store: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(_STORES_ARGUMENTS, args)), **kwargs}
        host = given.get("host_name", "")
        if given.get("is_master") and given.get("master_listen_fd") is None and _is_loopback(host):
            listener = _listener(host, given["port"])
            if listener:
                named = {**given, "port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
                kwargs = {name: value for name, value in named.items() if name not in _STORES_ARGUMENTS[: len(args)]}
                args = (*(named[name] for name in _STORES_ARGUMENTS[: len(args)]), *args[len(_STORES_ARGUMENTS) :])
        original(store, *args, **kwargs)

    if "master_listen_fd" in (original.__doc__ or ""):
        kind.__init__ = begin
