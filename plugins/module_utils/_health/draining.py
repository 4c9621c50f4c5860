"""Waits for a server's requests to end. SIGTERM would cut them off."""

from __future__ import annotations

import re
import time

from .._service.records import Server
from .client import Client, NoAnswer

_GAUGES = re.compile(r"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? +(\S+)", re.MULTILINE)
INTERVAL = 0.25


def in_flight(metrics: str) -> float | None:
    """None if the server does not count its requests. The gauges have no value before the first request."""
    values = [float(value) for value in _GAUGES.findall(metrics)]
    return sum(values) if values or "vllm:num_requests_running" in metrics else None


def wait(server: Server, timeout: float) -> list[str]:
    """Returns warnings. A server that cannot be drained is still replaced: that may be the cure."""
    client, deadline, idle = Client(server), time.monotonic() + timeout, 0
    while timeout > 0:
        try:
            count = in_flight(str(client.send({"path": "/metrics"}, min(timeout, 10))["body"]))
        except NoAnswer as error:
            return [f"The old server was stopped without draining: {error}."]
        if count is None:
            return ["The old server was stopped without draining: its /metrics does not count requests."]
        idle = 0 if count else idle + 1
        if idle == 2:  # a request that is still being tokenised shows only in the second reading
            break
        if count and time.monotonic() >= deadline:
            return [f"The old server still had {count:g} requests after {timeout:g} s. Raise vllm_drain_timeout."]
        time.sleep(INTERVAL)
    return []
