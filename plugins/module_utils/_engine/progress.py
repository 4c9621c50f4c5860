"""Tells a server that hangs from one that is idle, or busy with a long prompt."""

from __future__ import annotations

import re
import threading
import time
from contextlib import suppress

from .._base import ports
from .._base.errors import FleetError
from . import tasks
from .client import Client, NoAnswer

_GAUGES = re.compile(r"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? +(\S+)", re.MULTILINE)
COUNTERS = re.compile(
    r"^vllm:(?:iteration_tokens_total_count|prompt_tokens_total|generation_tokens_total)(?:\{.*\})? +(\S+)",
    re.MULTILINE,
)


def in_flight(metrics: str) -> float | None:
    """None if the server does not count its requests. The gauges have no value before the first request."""
    values = [float(value) for value in _GAUGES.findall(metrics)]
    return sum(values) if values or "vllm:num_requests_running" in metrics else None


def answers(client: Client, timeout: float, may_refuse: bool = False) -> bool:
    """Whether its engine does the least work that it can be given. A refusal never reaches the engine."""
    with suppress(FleetError):  # which leaves it unanswered
        client.model = client.model_card(timeout)["id"]
        status = client.send(tasks.SMALLEST[tasks.detect(client, timeout)], timeout)["status"]
        return bool(status == 200 or (status < 500 and may_refuse))
    return False


class Watch:
    """vLLM's gauges can be stale, and miss a request whose first step never ends. So an open connection counts as a
    request too, and a suspect is asked for one token: a server that is merely idle answers."""

    def __init__(self, client: Client, timeout: float, has_loaded: bool = False) -> None:
        self.client, self.timeout = client, timeout
        self.interval = min(timeout / 8, 5)
        self.counted: list[str] | None = [] if has_loaded else None  # until the server has loaded
        self.since: float | None = None  # it has had requests, and made no progress
        self.question: threading.Thread | None = None
        self.answered = threading.Event()

    def look(self) -> str | None:
        """Why the server counts as hung, if it does."""
        connected = len(ports.clients(self.client.port))
        try:
            metrics: str | None = str(self.client.send({"path": "/metrics"}, max(self.interval, 2))["body"])
        except NoAnswer:
            metrics = None
        counted = self.counted if metrics is None else COUNTERS.findall(metrics)
        requests = in_flight(metrics or "")
        is_asked = self.question is not None and self.question.is_alive()
        has_moved = counted is None or counted != self.counted or self.answered.is_set()
        if has_moved or not (requests or connected or self.since):
            self.counted, self.since = counted, None
            self.answered.clear()
            return None
        self.since = self.since or time.monotonic()
        waited = time.monotonic() - self.since
        if waited >= self.timeout and self.question:
            state = "no answer from /metrics" if metrics is None else f"{requests or 0:g} requests in its queue"
            return f"no token and no answer for {waited:.0f} s, with {connected} connections and {state}"
        if waited >= self.timeout / 4 and not is_asked:
            self.question = threading.Thread(target=self._ask, args=(bool(requests),), daemon=True)
            self.question.start()
        return None

    def _ask(self, has_requests: bool) -> None:
        if answers(self.client, self.timeout, may_refuse=not has_requests):
            self.answered.set()
