"""What a server's model does, by the routes that answer."""

from __future__ import annotations

import struct
from collections import Counter
from enum import Enum
from typing import Any, Mapping

from .client import Answer, Client


class Task(Enum):
    EMBED = "embed"
    RERANK = "rerank"
    CLASSIFY = "classify"
    POOL = "pool"  # a vector or a class for each token
    TRANSCRIBE = "transcribe"
    GENERATE = "generate"


def _silence() -> bytes:
    """A tenth of a second, as a WAV file."""
    samples, form = bytes(3200), struct.pack("<IHHIIHH", 16, 1, 1, 16000, 32000, 2, 16)
    content = b"WAVEfmt " + form + b"data" + struct.pack("<I", len(samples)) + samples
    return b"RIFF" + struct.pack("<I", len(content)) + content


# The least work of each kind.
SMALLEST: dict[Task, dict[str, Any]] = {
    Task.EMBED: {"path": "/v1/embeddings", "body": {"input": "Hello"}},
    Task.RERANK: {"path": "/v1/rerank", "body": {"query": "Hello", "documents": ["Hello"]}},
    Task.CLASSIFY: {"path": "/classify", "body": {"input": "Hello"}},
    Task.POOL: {"path": "/pooling", "body": {"input": "Hello"}},
    Task.TRANSCRIBE: {
        "path": "/v1/audio/transcriptions",
        "body": {"language": "en", "temperature": 0, "max_completion_tokens": 16},
        "sound": _silence(),
    },
    Task.GENERATE: {"path": "/v1/completions", "body": {"prompt": "Hello", "max_tokens": 1, "temperature": 0}},
}
_RESULTS = {
    Task.EMBED: ("data", "embedding"),
    Task.CLASSIFY: ("data", "probs"),
    Task.POOL: ("data", "data"),
    Task.RERANK: ("results", "relevance_score"),
}


def about(task: Task, text: str, **more: Any) -> dict[str, Any]:
    """The least request of its kind, on another text."""
    least = SMALLEST[task]
    name = next(name for name in ("prompt", "documents", "input") if name in least["body"])
    return {**least, "body": {**least["body"], name: [text] if name == "documents" else text, **more}}


def detect(client: Client, timeout: float) -> Task:
    """It is held to generate unless it shows another use, so one whose completions are broken fails its checks."""
    if _has_numbers(_result(client, Task.EMBED, timeout)):
        return Task.EMBED
    tokens = _result(client, Task.POOL, timeout)
    if isinstance(tokens, list) and tokens and _has_numbers(tokens[0]):  # such a server may rerank too
        return Task.POOL
    for task in (Task.RERANK, Task.CLASSIFY):
        if _result(client, task, timeout) is not None:
            return task
    return Task.TRANSCRIBE if _only_transcribes(client, timeout) else Task.GENERATE


def _result(client: Client, task: Task, timeout: float) -> Any:
    body, (results, field) = client.send(SMALLEST[task], timeout)["body"], _RESULTS[task]
    items = body.get(results) if isinstance(body, dict) else None
    return items[0].get(field) if isinstance(items, list) and items and isinstance(items[0], dict) else None


def _has_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], list)


def _only_transcribes(client: Client, timeout: float) -> bool:
    """A route that is there answers a GET with 405. Older vLLMs have every route, whatever the model."""
    if client.send({"path": SMALLEST[Task.TRANSCRIBE]["path"]}, timeout)["status"] != 405:
        return False
    completed = client.send(SMALLEST[Task.GENERATE], timeout)
    if completed["status"] == 404 or (isinstance(completed["body"], dict) and completed["body"].get("choices")):
        return completed["status"] == 404
    heard = client.send(SMALLEST[Task.TRANSCRIBE], timeout)["body"]
    return isinstance(heard, dict) and "text" in heard


def send_singly(client: Client, request: Mapping[str, Any], timeout: float) -> Answer:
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
