"""Runs in the server, and decides which requests reach vLLM: those with a key, and none while the server drains.

vLLM asks for its key under a few prefixes, and serves routes such as /invocations and /sleep beside them. It uses
uvicorn in every version, so the guard goes around whatever uvicorn is given. It imports nothing of ours.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sys
from contextlib import suppress
from typing import Any, Iterator

# What probes, load balancers and Prometheus read, and the API's own description.
OPEN = (
    *("/health", "/ping", "/load", "/version", "/metrics", "/metrics/"),
    *("/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"),
)
HEALTH = ("/health", "/ping")
FURTHER_KEYS = "FLEETOPS_VLLM_FURTHER_KEYS"  # a line each. vLLM's own variable holds only one.
KEYS = "keys"  # beside this file: the digest of each key that holds now, a line each
FOLLOWS_KEYS = "follows-keys"  # in the run folder, once this start's guard reads that file
ROUTES = "routes.json"  # in the run folder, for verify
REQUESTS = "requests"  # there too, as PID.requests: how many that process is answering, and the pieces it has sent
DRAINS_OWN = "fleetops_vllm_drain"  # the query of a request by which a drain sees whether the engine hangs

UNAUTHORIZED = {"error": "Unauthorized"}
DRAINING = {"error": {"message": "The server is about to stop. Try again.", "type": "ServiceUnavailable", "code": 503}}


def is_open(method: str, path: str) -> bool:
    """OPTIONS is a browser's question before the real request, and cannot carry a key."""
    if method in ("GET", "HEAD"):
        return path in OPEN or path.startswith("/static/")
    return method == "OPTIONS" or (method, path) == ("POST", "/ping")


def is_draining(folder: int) -> bool:
    """A drain holds a lock on the run folder. So one that is killed leaves the server open."""
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(folder, fcntl.LOCK_UN)
    return False


class Tally:
    """The requests that this process is answering, where a drain can read their number."""

    def __init__(self, run_folder: str) -> None:
        self.folder = os.open(run_folder, os.O_RDONLY)
        self.file = os.open(os.path.join(run_folder, f"{os.getpid()}.{REQUESTS}"), os.O_WRONLY | os.O_CREAT, 0o644)
        self.count = self.pieces = 0
        self.add()

    def add(self, requests: int = 0, pieces: int = 0) -> None:
        self.count, self.pieces = self.count + requests, self.pieces + pieces
        with suppress(OSError):  # a full disk must fail no request
            os.pwrite(self.file, b"%9d %18d" % (self.count, self.pieces), 0)


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).hexdigest().encode()


class Keys:
    """Those that the server was started with, until the file names others. An exported image has no such file."""

    def __init__(self, flagged: list[str], run_folder: str | None) -> None:
        given = [*flagged, os.environ.get("VLLM_API_KEY", ""), *os.environ.get(FURTHER_KEYS, "").splitlines()]
        started_with = [os.fsencode(key) for key in given if key]
        self.of_vllm = next(iter(started_with), None)  # which vLLM asks for as long as it runs
        self.digests = set(map(digest, started_with))
        self.file = os.path.join(os.path.dirname(__file__), KEYS) if run_folder else None
        if run_folder:
            open(os.path.join(run_folder, FOLLOWS_KEYS), "w").close()

    def admit(self, authorization: bytes) -> bool:
        """A file that is lost or empty leaves the keys as they were."""
        if self.file:
            with suppress(OSError), open(self.file, "rb") as stream:
                self.digests = set(stream.read().split()) or self.digests
        scheme, __, given = authorization.partition(b" ")
        return not self.digests or (scheme.lower() == b"bearer" and digest(given) in self.digests)


class Guard:
    def __init__(self, app: Any, keys: Keys, root: str, tally: Tally | None) -> None:
        self.app, self.keys, self.root, self.tally = app, keys, root.rstrip("/"), tally

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope.get("path", "")
        path = path[len(self.root) :] if path.startswith(self.root + "/") else path
        if scope["type"] == "lifespan" or is_open(scope.get("method", ""), path):
            is_failed = path in HEALTH and self.tally and is_draining(self.tally.folder)
            await (_refuse(scope, send, 503, DRAINING) if is_failed else self.app(scope, receive, send))
        elif not self.keys.admit(dict(scope["headers"]).get(b"authorization", b"")):
            await _refuse(scope, send, 401, UNAUTHORIZED)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if self.keys.of_vllm:
            others = [header for header in scope["headers"] if header[0] != b"authorization"]
            scope["headers"] = [*others, (b"authorization", b"Bearer " + self.keys.of_vllm)]
        if self.tally is None or scope["query_string"] == DRAINS_OWN.encode():
            await self.app(scope, receive, send)
            return
        tally = self.tally

        async def counting(message: Any) -> None:
            tally.add(pieces=1)
            await send(message)

        tally.add(1)  # first, so that a drain which begins now either sees this request or turns it away
        try:
            is_turned_away = is_draining(tally.folder)
            await (_refuse(scope, send, 503, DRAINING) if is_turned_away else self.app(scope, receive, counting))
        finally:
            tally.add(-1)


async def _refuse(scope: dict[str, Any], send: Any, status: int, reason: object) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    body = json.dumps(reason).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def routes(app: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each method with its path, also where the API's description hides it. A WebSocket begins as a GET."""
    for route in getattr(app, "routes", ()):
        path = prefix + getattr(route, "path", "")
        included = getattr(route, "original_router", route)  # newer FastAPIs keep routers as a tree
        if getattr(included, "routes", None):
            yield from routes(included, path)
        elif path:
            yield from ((method, path) for method in sorted(getattr(route, "methods", None) or ["GET"]))


def protect(config: Any) -> None:
    """`config` is uvicorn's, just loaded. Other servers in vLLM's processes, such as a KV connector's, stay open."""
    found = list(routes(config.app))
    if "/v1/models" not in (path for __, path in found):
        return
    flagged = getattr(getattr(config.app.state, "args", None), "api_key", None)  # an image may be run with the flag
    folder = os.environ.get("FLEETOPS_VLLM_RUN_DIR")  # an export has none
    keys = Keys([flagged] if isinstance(flagged, str) else flagged or [], folder)
    tally = Tally(folder) if folder else None
    config.loaded_app = Guard(config.loaded_app, keys, config.app.root_path or "", tally)
    if folder:
        path = os.path.join(folder, ROUTES)
        with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as stream:
            json.dump(found, stream)
        os.rename(stream.name, path)


def install() -> None:
    """Call it once uvicorn.config is imported."""
    kind = sys.modules["uvicorn.config"].Config
    original = kind.load

    def load(config: Any) -> None:
        original(config)
        protect(config)

    kind.load = load
