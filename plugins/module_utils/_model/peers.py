"""Passes a model's files from node to node with rsync. A node serves them for one run, behind that run's password."""

from __future__ import annotations

import math
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from typing import Iterable

from .._base import children, detached, durable
from .._base.errors import FleetError
from .shelf import FOLDER, Shelf

IDLE_SECONDS = 1800  # after which a node stops serving, should the run have died
TURN_SECONDS = 20  # for one call of rsync. The next one goes on where it ended.
MOST_CLIENTS = 8
_USER = "fleetops"


@dataclass(frozen=True)
class Peer:
    address: str
    port: int


def _rsync() -> str:
    found = shutil.which("rsync", path=os.pathsep.join([os.environ.get("PATH", ""), children.SYSTEM_PATH]))
    if found is None:
        raise FleetError("The node has no rsync. Install it, or unset vllm_model_peers.")
    return found


def _folder(shelf: Shelf) -> str:
    return shelf.store.path(FOLDER, "offer")


def offer(shelf: Shelf, at: Peer, password: str) -> Peer:
    """Port 0 stands for any."""
    rsync, folder = _rsync(), _folder(shelf)
    withdraw(shelf)
    try:
        family = socket.getaddrinfo(at.address, at.port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((at.address, at.port), family=family)
    except OSError as error:
        raise FleetError(
            f"The node cannot listen on {at.address}, port {at.port}: {error.strerror}. "
            "Set vllm_model_peer_address to an address of its own that the other nodes reach."
        ) from error
    with listener:
        durable.make_folder(folder, 0o700)
        durable.write(f"{folder}/password", f"{_USER}:{password}\n".encode(), 0o600)
        durable.write(f"{folder}/rsyncd.conf", _settings(shelf.files, folder).encode(), 0o600)
        detached.leave_running(lambda: _serve(listener, rsync, folder))
        return Peer(at.address, listener.getsockname()[1])


def _settings(files: str, folder: str) -> str:
    account = f"uid = {os.geteuid()}\ngid = {os.getegid()}\n" if os.geteuid() == 0 else ""
    return f"""{account}use chroot = no
reverse lookup = no
timeout = 60
[files]
path = {files}
read only = yes
list = no
auth users = {_USER}
secrets file = {folder}/password
"""


def _serve(listener: socket.socket, rsync: str, folder: str) -> None:
    """As inetd would, so that the port is chosen without a race, and nothing outlives the offer."""
    os.closerange(3, listener.fileno())  # it must keep nobody's lock or pipe
    os.closerange(listener.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    clients: list[subprocess.Popen[bytes]] = []
    busy = time.monotonic()
    with open(f"{folder}/password", "rb") as password:
        while os.fstat(password.fileno()).st_nlink:
            clients = [client for client in clients if client.poll() is None]
            if time.monotonic() - busy > IDLE_SECONDS:
                shutil.rmtree(folder)
            if select.select([listener] * (len(clients) < MOST_CLIENTS), [], [], 0.1)[0]:
                with listener.accept()[0] as connection:
                    argv = [rsync, "--daemon", f"--config={folder}/rsyncd.conf"]
                    clients.append(subprocess.Popen(argv, stdin=connection.fileno(), stdout=connection.fileno()))
                busy = time.monotonic()
    for client in clients:
        client.kill()


def withdraw(shelf: Shelf) -> None:
    if os.path.isdir(_folder(shelf)):
        shutil.rmtree(_folder(shelf))
        time.sleep(0.2)  # its server has then let go of the port


def fetch(shelf: Shelf, peer: Peer, password: str, shas: Iterable[str], bytes_a_second: float) -> str | None:
    """For one turn. Returns what went wrong with the peer."""
    host = f"[{peer.address}]" if ":" in peer.address else peer.address
    source = f"rsync://{_USER}@{host}:{peer.port}/files/"
    options = ["--append", "--chmod=F644", "--contimeout=10", f"--bwlimit={math.ceil(bytes_a_second / 1024)}"]
    with tempfile.NamedTemporaryFile("w") as names:  # there may be more than a command line holds
        print(*shas, sep="\n", file=names, flush=True)
        argv = [_rsync(), *options, f"--files-from={names.name}", source, shelf.incoming]
        finished = children.run(argv, TURN_SECONDS, {"RSYNC_PASSWORD": password})
    return None if finished.ok or finished.status is None else f"rsync {finished.explain()}"
