"""Whether a server draws what its own probabilities allow."""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple, Sequence, Tuple

from . import texts
from .asking import Asker, Unsuitable
from .samples import Sample, is_plain

DRAWS, MOST_DRAWS = 32, 320
CHANCE = 1e-7  # that a right sampler fails one test
SUSPECT = 0.05  # draws that are less likely than this are followed by more
SLACK = 0.15  # how far a log-probability may move between two batches, in 16 bits
Ranked = Sequence[Tuple[str, float]]


class Setting(NamedTuple):
    name: str
    temperature: float = 1
    top_k: int = -1
    top_p: float = 1


def ranked(sample: Sample) -> Ranked:
    return sorted(sample.tops[0].items(), key=lambda pair: -pair[1])


def _suitability(sample: Sample) -> float:
    """Best where the first token has about twice the odds of the second, and the third ends a clear nucleus."""
    best = ranked(sample)
    is_usable = len(best) >= 10 and all(is_plain(token) for token, __ in best[:6])
    if not (is_usable and best[-1][1] < best[4][1] - 2 * SLACK):
        return -math.inf
    return min(best[2][1] - best[3][1], 0.5) - abs(best[0][1] - best[1][1] - 0.7)


def problems(asker: Asker) -> Iterator[str]:
    reference = max(asker.complete(texts.OPEN_ENDED, 1), key=_suitability)
    if _suitability(reference) == -math.inf:
        raise Unsuitable("its likeliest tokens are too few, or too alike")
    prompt, best = reference.prompt, ranked(reference)
    odds = [math.exp(value) for __, value in best]
    for setting in (
        Setting("temperature", temperature=0.25, top_k=5),
        Setting("top-k", top_k=3),
        Setting("top-p", top_p=round(odds[0] + odds[1] + odds[2] / 2, 4)),
    ):
        options = {"temperature": setting.temperature, "top_k": setting.top_k, "top_p": setting.top_p, "logprobs": 1}
        drawn: list[str] = []
        while not drawn or (len(drawn) < MOST_DRAWS and _is_undecided(best, setting, drawn)):
            drawn += [sample.tokens[0] for sample in asker.complete([prompt] * DRAWS, 1, **options)]
        for finding in itertools.islice(judge(best, setting, drawn), 1):
            given = ", ".join(f"{name} {value:g}" for name, value in options.items() if name != "logprobs")
            yield f"The probe 'sampling with {setting.name}' failed: after {prompt!r}, with {given}, {finding}."


def _is_undecided(best: Ranked, setting: Setting, drawn: Sequence[str]) -> bool:
    return any(judge(best, setting, drawn, SUSPECT)) and not any(judge(best, setting, drawn))


def judge(best: Ranked, setting: Setting, drawn: Sequence[str], chance: float = CHANCE) -> Iterator[str]:
    """A token near the edge of what the setting allows may be on either side of it."""
    fewest = most = setting.top_k
    if setting.top_p < 1:
        before = [0.0, *itertools.accumulate(math.exp(value) for __, value in best)][:-1]
        fewest, most = (sum(mass < setting.top_p * math.exp(way * SLACK) for mass in before) for way in (-1, 1))
    most = sum(value >= best[most - 1][1] - SLACK for __, value in best)
    strays = [token for token in drawn if token not in dict(best[:most])]
    if strays and most < len(best):
        yield f"{len(strays)} of {len(drawn)} draws were tokens that this rules out, such as {strays[0]!r}"
    weights = [math.exp((value - best[0][1]) / setting.temperature) for __, value in best]
    for at, (token, __) in enumerate(best[:2]):
        others = [sum(weights[:count]) - weights[at] for count in (most, max(fewest, 2))]
        low, high = (
            weights[at] / (weights[at] + rest * math.exp(way * SLACK / setting.temperature))
            for rest, way in zip(others, (1, -1))
        )
        count, total = drawn.count(token), len(drawn)
        is_rare = at < fewest and most < len(best) and _at_most(count, total, low) < chance
        if is_rare or (fewest > 1 and _at_most(total - count, total, 1 - high) < chance):
            yield f"{token!r} was drawn {count} times in {total}, and its probability is {low:.0%} to {high:.0%}"


def _at_most(count: int, total: int, chance: float) -> float:
    return sum(math.comb(total, hits) * chance**hits * (1 - chance) ** (total - hits) for hits in range(count + 1))
