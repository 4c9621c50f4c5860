"""What a server's model does, by the routes that answer."""

from __future__ import annotations

from enum import Enum
from typing import Any

from .client import Client


class Task(Enum):
    EMBED = "embed"
    RERANK = "rerank"
    CLASSIFY = "classify"
    GENERATE = "generate"


# The least work of each kind.
SMALLEST: dict[Task, dict[str, Any]] = {
    Task.EMBED: {"path": "/v1/embeddings", "body": {"input": "Hello"}},
    Task.RERANK: {"path": "/v1/rerank", "body": {"query": "Hello", "documents": ["Hello"]}},
    Task.CLASSIFY: {"path": "/classify", "body": {"input": "Hello"}},
    Task.GENERATE: {"path": "/v1/completions", "body": {"prompt": "Hello", "max_tokens": 1, "temperature": 0}},
}
_RESULTS = {
    Task.EMBED: ("data", "embedding"),
    Task.RERANK: ("results", "relevance_score"),
    Task.CLASSIFY: ("data", "probs"),
}


def about(task: Task, text: str, **more: Any) -> dict[str, Any]:
    """The least request of its kind, on another text."""
    least = SMALLEST[task]
    name = next(name for name in ("prompt", "documents", "input") if name in least["body"])
    return {**least, "body": {**least["body"], name: [text] if name == "documents" else text, **more}}


def detect(client: Client, timeout: float) -> Task:
    """It is held to generate unless it shows another use, so one whose completions are broken fails its checks."""
    for task, (results, field) in _RESULTS.items():
        body = client.send(SMALLEST[task], timeout)["body"]
        found = body.get(results) if isinstance(body, dict) else None
        if isinstance(found, list) and found and isinstance(found[0], dict) and field in found[0]:
            return task
    return Task.GENERATE
