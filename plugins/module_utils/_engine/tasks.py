"""What a server's model does, by the routes that answer."""

from __future__ import annotations

from collections import Counter
from enum import Enum
from typing import Any, Mapping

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


def send_singly(client: Client, request: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """A request with several texts, as one request for each. The answers are joined as the server would have."""
    body = request.get("body") or {}
    name = next((name for name in ("prompt", "documents", "input") if _are_several(body.get(name))), None)
    if name is None or body.get("stream") or request["path"] not in (each["path"] for each in SMALLEST.values()):
        return client.send(request, timeout)
    results = {"prompt": "choices", "documents": "results", "input": "data"}[name]
    answers = []
    for text in body[name]:
        answer = client.send({**request, "body": {**body, name: [text]}}, timeout)
        if not (answer["status"] == 200 and isinstance(answer["body"], dict) and answer["body"].get(results)):
            return answer
        answers.append(answer)
    items = [
        {**item, "index": at} for at, item in enumerate(item for each in answers for item in each["body"][results])
    ]
    if name == "documents":
        items = sorted(items, key=lambda item: -(item.get("relevance_score") or 0))[: body.get("top_n") or None]
    usage: Counter[str] = Counter()
    for each in answers:
        usage.update(
            {kind: count for kind, count in (each["body"].get("usage") or {}).items() if isinstance(count, int)}
        )
    joined = {**answers[0]["body"], results: items, "usage": dict(usage)}
    return {**answers[0], "body": joined, "seconds": sum(each["seconds"] for each in answers)}


def is_batch(request: Mapping[str, Any]) -> bool:
    return any(map(_are_several, map((request.get("body") or {}).get, ("prompt", "documents", "input"))))


def _are_several(texts: object) -> bool:
    """A list of numbers is one text, as tokens."""
    return isinstance(texts, list) and len(texts) > 1 and not isinstance(texts[0], int)
