"""Runs in the server, and asks for the API key on every route but a few that only report.

vLLM asks for it under a few prefixes, and serves routes such as /invocations and /sleep beside them. It uses uvicorn
in every version, so the guard goes around whatever uvicorn is given. It imports nothing of ours.
"""

from __future__ import annotations

import hmac
import json
import os
import sys
from typing import Any, Iterator

# What probes, load balancers and Prometheus read, and the API's own description.
OPEN = (
    *("/health", "/ping", "/load", "/version", "/metrics", "/metrics/"),
    *("/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"),
)
ROUTES = "routes.json"  # in the run folder, for verify
REFUSAL = b'{"error":"Unauthorized"}'


def is_open(method: str, path: str) -> bool:
    """OPTIONS is a browser's question before the real request, and cannot carry a key."""
    if method in ("GET", "HEAD"):
        return path in OPEN or path.startswith("/static/")
    return method == "OPTIONS" or (method, path) == ("POST", "/ping")


class Guard:
    def __init__(self, app: Any, keys: list[str], root: str) -> None:
        self.app, self.keys, self.root = app, [os.fsencode(key) for key in keys], root.rstrip("/")

    def admits(self, scope: dict[str, Any]) -> bool:
        path = scope["path"]
        if is_open(scope.get("method", ""), path[len(self.root) :] if path.startswith(self.root + "/") else path):
            return True
        scheme, __, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self.keys)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self.admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(REFUSAL))]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": REFUSAL})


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
    keys = [os.environ.get("VLLM_API_KEY"), *([flagged] if isinstance(flagged, str) else flagged or [])]
    if any(keys):
        config.loaded_app = Guard(config.loaded_app, [key for key in keys if key], config.app.root_path or "")
    if any(keys) and "FLEETOPS_VLLM_RUN_DIR" in os.environ:  # an export has none
        path = os.path.join(os.environ["FLEETOPS_VLLM_RUN_DIR"], ROUTES)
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
