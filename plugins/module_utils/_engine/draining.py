"""Waits for a server's requests to end. SIGTERM would cut them off."""

from __future__ import annotations

import re
import time

from .._base import ports
from .._release.record import Server
from .client import Client, NoAnswer

_GAUGES = re.compile(r"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? +(\S+)", re.MULTILINE)
INTERVAL = 0.25
# vLLM counts a request only after its first step, which can be a long prefill. So a connection that stays open is
# given this long to turn out to be one.
QUIET = 30


def in_flight(metrics: str) -> float | None:
    """None if the server does not count its requests. The gauges have no value before the first request."""
    values = [float(value) for value in _GAUGES.findall(metrics)]
    return sum(values) if values or "vllm:num_requests_running" in metrics else None


def wait(server: Server, timeout: float) -> list[str]:
    """Returns warnings. A server that cannot be drained is still replaced: that may be the cure."""
    client, began = Client(server), time.monotonic()
    quiet_since, connected = began, None
    while timeout > 0:
        try:
            count = in_flight(str(client.send({"path": "/metrics"}, min(timeout, 10))["body"]))
        except NoAnswer as error:
            return [f"The old server was stopped without draining: {error}."]
        if count is None:
            return ["The old server was stopped without draining: its /metrics does not count requests."]
        now, before, connected = time.monotonic(), connected, ports.clients(server.port)
        if count:
            quiet_since = now
            if now - began >= timeout:
                return [f"The old server still had {count:g} requests after {timeout:g} s. Raise vllm_drain_timeout."]
        elif before is not None and (not before & connected or now - quiet_since >= QUIET or now - began >= timeout):
            break
        time.sleep(INTERVAL)
    return []
