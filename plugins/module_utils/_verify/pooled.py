"""The numbers of a server that does not generate: its vectors or scores for fixed texts."""

from __future__ import annotations

import math
import operator
from typing import Any, Dict, List, Mapping

from .._engine import tasks
from .._engine.tasks import Task
from . import texts
from .asking import Asker, Broken, Declined

Vectors = Dict[str, List[float]]  # by text. All scores together are one vector.
SCORES = "the fixed texts"
KEPT, KEPT_OF_A_TOKEN = 256, 16  # numbers of a vector
_SENTENCES = [text for pair in texts.PAIRS for text in pair]


def take(asker: Asker, task: Task) -> Vectors:
    try:
        found = _scores(asker, task) if task in (Task.RERANK, Task.CLASSIFY) else _vectors(asker, task)
        if not all(math.isfinite(each) for vector in found.values() for each in vector):
            raise Broken("its numbers are NaN or infinite")
        return {text: [float(f"{each:.5g}") for each in vector] for text, vector in found.items()}
    except (TypeError, LookupError) as error:
        raise Declined("it gives no numbers") from error


def _ask(asker: Asker, task: Task, field: str, **body: Any) -> list[Any]:
    answer = asker.send({"path": tasks.SMALLEST[task]["path"], "body": body})["body"]
    items = answer["results" if task is Task.RERANK else "data"]
    return [item[field] for item in sorted(items, key=lambda item: item.get("index", 0))]


def _vectors(asker: Asker, task: Task) -> Vectors:
    if task is Task.EMBED:
        return {text: each[:KEPT] for text, each in zip(_SENTENCES, _ask(asker, task, "embedding", input=_SENTENCES))}
    return {
        text: [number for token in tokens for number in token[:KEPT_OF_A_TOKEN]][:KEPT]
        for text, tokens in zip(_SENTENCES, _ask(asker, task, "data", input=_SENTENCES))
    }


def _scores(asker: Asker, task: Task) -> Vectors:
    if task is Task.CLASSIFY:
        rows = [each[:KEPT] for each in _ask(asker, task, "probs", input=_SENTENCES)]
    else:
        documents = [second for __, second in texts.PAIRS]
        rows = [_ask(asker, task, "relevance_score", query=first, documents=documents) for first, __ in texts.PAIRS]
    return {SCORES: [score for row in rows for score in row]}


def distance(one: Vectors, other: Vectors) -> tuple[float, str]:
    """The mean, and the text that differs most. For two vectors of one length it is 1 less their cosine."""
    sizes = {text: _apart(text, one[text], other[text]) for text in one if text in other}
    return sum(sizes.values()) / len(sizes), max(sizes, key=sizes.__getitem__)


def _scaled(text: str, vector: list[float]) -> list[float]:
    """Probabilities hide a change near 0 and 1, and their logarithms do not."""
    are_odds = text == SCORES and all(0 <= each <= 1 for each in vector)
    return [math.log(max(each, 1e-6)) for each in vector] if are_odds else vector


def _apart(text: str, one: list[float], other: list[float]) -> float:
    """What is kept of a wide vector is short, and counts as much as the whole. Scores near 0 are mostly roundings."""
    if len(one) != len(other):
        return 1
    one, other = _scaled(text, one), _scaled(text, other)
    length = max(math.hypot(*one), math.hypot(*other), 1 if text == SCORES else 1e-9)
    return (math.dist(one, other) / length) ** 2 / 2


def matched(found: Mapping[str, list[float]], task: Task) -> int | None:
    """How many of texts.PAIRS it puts together. None for a task that has no right answer."""
    count = len(texts.PAIRS)
    if task is Task.RERANK:
        rows = [found[SCORES][at * count :][:count] for at in range(count)]
    elif task is Task.EMBED:
        rows = [[_cosine(found[first], found[second]) for __, second in texts.PAIRS] for first, __ in texts.PAIRS]
    else:
        return None
    return sum(row.index(max(row)) == at for at, row in enumerate(rows))


def _cosine(one: list[float], other: list[float]) -> float:
    return float(sum(map(operator.mul, one, other)) / (math.hypot(*one) * math.hypot(*other) or 1))
