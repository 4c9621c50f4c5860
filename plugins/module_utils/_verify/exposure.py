"""What the server offers to someone without its key: routes that answer, and other ports that its processes hold."""

from __future__ import annotations

import os
import re
from typing import Iterable, Iterator
from urllib.parse import quote

from .._base import durable, ports, processes
from .._base.errors import given
from .._base.processes import Process
from .._engine import parallelism
from .._engine.client import Client
from .._launcher import guard, loopback, witness
from .._records.release import Release, Server
from .._store.store import Store

NAMED_PORTS = 3
REFUSED = (401, 403)
# Tried too, for a server that does not list its routes.
KNOWN = (
    "/invocations",
    "/pooling",
    "/classify",
    "/score",
    "/rerank",
    "/sleep",
    "/reset_prefix_cache",
    "/start_profile",
)


def _listed(store: Store, client: Client, timeout: float) -> set[tuple[str, str]]:
    noted = {(method, path) for method, path in durable.read_json(store.path("run", guard.ROUTES)) or []}
    body = None if noted else client.send({"path": "/openapi.json"}, timeout)["body"]
    described = body.get("paths", {}) if isinstance(body, dict) else {}
    return noted | {(method.upper(), path) for path, methods in described.items() for method in methods}


def route_problems(store: Store, client: Client, timeout: float) -> Iterator[str]:
    """A route's own method is sent only where a GET was refused. An open /sleep must not put the server to sleep."""

    def status(method: str, path: str) -> int:
        request = {"method": method, "path": quote(re.sub(r"\{.*?\}", "0", path)), "auth": False}
        return int(client.send(request if method == "GET" else {**request, "raw": "{"}, timeout)["status"])

    listed, found = _listed(store, client, timeout), []
    for method, path in sorted(listed | {("POST", path) for path in KNOWN}):
        if guard.is_open(method, path) or method == "HEAD":
            continue
        first = status("GET", path)
        is_absent = first == 404 and (method, path) not in listed
        if not is_absent and (first not in REFUSED or status(method, path) not in REFUSED):
            found.append(f"{method} {path}")
    if found:
        yield (
            f"The server has a key, and these routes do not ask for it: {', '.join(found)}. If an earlier version of "
            "this collection started it, deploy with vllm_force_restart. If not, use vLLM's Python front end."
        )


def key_problems(server: Server, keys: Iterable[str], timeout: float, removed: Iterable[str] = ()) -> Iterator[str]:
    if any(Client(server, key).send({"path": "/v1/models"}, timeout)["status"] not in REFUSED for key in removed):
        yield "The server still accepts a key that vllm_api_key no longer has. Deploy with vllm_force_restart."
    for number, key in enumerate(keys, 1):
        if Client(server, key).send({"path": "/v1/models"}, timeout)["status"] in REFUSED:
            yield f"The server refuses key {number} of vllm_api_key. Several keys need vLLM's Python front end."


def open_ports(
    store: Store, release: Release, members: Iterable[Process], is_return: bool
) -> tuple[list[str], list[str]]:
    """Problems and warnings. vLLM's workers talk through ports of their own, which no key guards.

    Those of a server that spans machines are open by design, and so is a port that the user has named. With
    `is_return`, an earlier release starts again, which a port that it has always had must not prevent.
    """
    server = given(release.server)
    if parallelism.may_span_nodes(server.args):
        return [], []
    chosen = {server.port, *map(int, re.findall(r"\b\d{2,5}\b", " ".join([*server.argv[1:], *release.env.values()])))}
    beyond = {
        listener.inode: f"{listener.address} port {port}"
        for port, listener in ports.every_listener()
        if port not in chosen and not ports.is_loopback(listener.address)
    }
    held = {beyond[inode]: each.pid for each in members for inode in processes.sockets(each.pid).intersection(beyond)}
    if not held:
        return [], []
    named = ", ".join(f"{place} (pid {pid})" for place, pid in sorted(held.items())[:NAMED_PORTS])
    if len(held) > NAMED_PORTS:
        named += f" and {len(held) - NAMED_PORTS} more, which `ss -ltnp` lists"
    found = f"The server also listens on {named}, and no key guards that."
    if not loopback.is_wanted(release.env):
        return [], [f"{found} VLLM_HOST_IP in vllm_env asks for it. Take that out, or guard them with a firewall."]
    if is_return:
        return [], [f"{found} Guard it with a firewall."]
    if not os.path.exists(store.path("witness", f"{witness.LOOPBACK}.py")):  # and an upgrade restarts no server
        return [], [f"{found} Its next start closes it, as with vllm_force_restart."]
    return [
        f"{found} If other machines are meant to reach it, name the port in the server's flags or in vllm_env, or set "
        "VLLM_HOST_IP there to the node's address. Then guard it with a firewall."
    ], []
