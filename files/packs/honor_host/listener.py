"""Binds the API server's socket to the address in --host."""

from __future__ import annotations

import socket


def bind_as_asked(unbound: socket.socket, host: str | None, port: int) -> socket.socket:
    """A socket bound to `host`, in place of vLLM's own, which can only be IPv4. No host means every interface."""
    unbound.close()
    sock = socket.socket(socket.AF_INET6 if host and ":" in host else socket.AF_INET, socket.SOCK_STREAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((host or "", port))
    return sock
