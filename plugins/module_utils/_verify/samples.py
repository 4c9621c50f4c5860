"""What a server thought at each token that it generated, and how far two such thoughts are apart."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Dict, Iterable, Iterator, List, NamedTuple, Sequence

Top = Dict[str, float]  # the log-probabilities of the likeliest tokens
# In nats a token. docs/figures.md has the measurements.
WEIGHTS_LOSS, ADAPTERS_LOSS, UNFORESEEN = 0.3, 0.7, -12


@dataclass(frozen=True)
class Sample:
    prompt: str  # its end
    tokens: List[str]
    tops: List[Top]


class Gap(NamedTuple):
    """Two answers to one context."""

    size: float
    context: str
    expected: Top
    found: Top
    texts: tuple[str, str]


def is_plain(token: str) -> bool:
    """Special tokens and pieces of characters look alike once they are text."""
    return token != "" and "\ufffd" not in token and not token.startswith("bytes:")


def distance(one: Top, other: Top) -> float:
    """The mean of the two KL divergences, over the listed tokens. One that a list lacks is at most its last."""
    floors = min(one.values()), min(other.values())
    total = mass = 0.0
    for token in filter(is_plain, {*one, *other}):
        first, second = one.get(token), other.get(token)
        p = min(floors[0], other[token]) if first is None else first
        q = min(floors[1], one[token]) if second is None else second
        total += (math.exp(p) - math.exp(q)) * (p - q) / 2
        mass += (math.exp(p) + math.exp(q)) / 2
    return total / max(mass, 0.25)


def gaps(expected: Sample, found: Sample) -> Iterator[Gap]:
    """Until the two choose different tokens: from there on they answer different questions."""
    texts = "".join(expected.tokens), "".join(found.tokens)
    for at, (one, other) in enumerate(zip(expected.tops, found.tops)):
        yield Gap(distance(one, other), expected.prompt + "".join(expected.tokens[:at]), one, other, texts)
        if expected.tokens[at] != found.tokens[at] or not is_plain(found.tokens[at]):
            return


def size(found: Sequence[Gap]) -> float:
    """The mean, without the largest one in a hundred: in a mixture of experts a rounding can flip a route."""
    kept = sorted(gap.size for gap in found)[: len(found) - len(found) // 100]
    return sum(kept) / len(kept)


def foresight(top: Top, sequel: str) -> float | None:
    """The log-probability that the server gave to the real text, if that is among its likeliest tokens."""
    right = sum(math.exp(value) for token, value in top.items() if is_plain(token) and sequel.startswith(token))
    return math.log(right) if right else None


def gain(old: Sample, new: Sample, sequel: str) -> float:
    """How much likelier the real text is to the new server, in nats, for as long as both generate it."""
    total = 0.0
    for at, (one, other) in enumerate(zip(old.tops, new.tops)):
        before, after = foresight(one, sequel), foresight(other, sequel)
        if before is not None or after is not None:  # what a list lacks is guessed in favour of the old server
            total += min(other.values()) - 1 if after is None else after
            total -= min(one.values()) if before is None else before
        token = new.tokens[at]
        if not (token == old.tokens[at] and is_plain(token) and sequel.startswith(token)):
            break
        sequel = sequel[len(token) :]
    return total


def loss(answers: Iterable[tuple[Sample, Sample, str]]) -> float:
    """How much less likely the real next token is in the second of each pair, in nats a token."""

    def score(sample: Sample, sequel: str) -> float:
        found = foresight(sample.tops[0], sequel)
        return max(min(sample.tops[0].values()) - 1 if found is None else found, UNFORESEEN)

    losses = [score(old, sequel) - score(new, sequel) for old, new, sequel in answers]
    return sum(losses) / len(losses) if losses else 0


def parting(found: Sequence[Gap], names: tuple[str, str]) -> str:
    """The place where the two differ most, for a message."""
    worst = max(found, key=lambda gap: gap.size)
    lines = [f"After {worst.context[-70:]!r}:"]
    for name, top, text in zip(names, (worst.expected, worst.found), worst.texts):
        best = sorted(top, key=top.__getitem__, reverse=True)[:3]
        odds = ", ".join(f"{token!r} {math.exp(top[token]):.1%}" for token in best)
        lines.append(f"  {name} expects {odds}. Its whole answer: {text!r}")
    return "\n".join(lines)
