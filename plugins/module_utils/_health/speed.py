"""Decode speed and time to first token, from streamed completions."""

from __future__ import annotations

from .._base.errors import FleetError
from .._engine.client import Client

TOKENS, RUNS = 32, 2
_BODY = {
    "prompt": "A short history of the bicycle:",
    "max_tokens": TOKENS,
    "ignore_eos": True,
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def _once(client: Client, timeout: float) -> tuple[float, float]:
    answer = client.send({"path": "/v1/completions", "body": _BODY}, timeout)
    events = [(when, event) for when, event in zip(answer["times"], answer["events"]) if isinstance(event, dict)]
    times = [when for when, event in events if event.get("choices")]
    if answer["status"] != 200 or len(times) < 2:
        raise FleetError(
            f"A streamed completion got status {answer['status']} and {len(times)} chunks: {answer['body']}"
        )
    tokens = max(((event.get("usage") or {}).get("completion_tokens") or 0) for __, event in events) or len(times)
    return (tokens - 1) / max(times[-1] - times[0], 1e-3), times[0]


def measure(client: Client, timeout: float) -> dict[str, float]:
    """The best of a few runs, since the first warms the server up."""
    rates, delays = zip(*(_once(client, timeout) for __ in range(RUNS)))
    return {"tokens_per_second": round(max(rates), 1), "first_token_seconds": round(min(delays), 3)}
