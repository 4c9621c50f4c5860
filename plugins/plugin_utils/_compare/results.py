"""A comparison's figures, and which differences are more than noise."""

from __future__ import annotations

import math
import statistics
from typing import Any, NamedTuple, Sequence

from .._reports import tables
from .._rollout import wording
from .._rollout.outcome import Comparison, Variant
from .variants import BASE

# Student's t at 99%, two-sided, by degrees of freedom. Between two entries the stricter one counts.
_CRITICAL = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.6, 5: 4.03, 6: 3.71, 8: 3.36, 10: 3.17, 15: 2.95, 30: 2.75}
LEAST = 0.01  # a smaller difference counts as noise, however steady the rounds were


class Metric(NamedTuple):
    title: str
    unit: str
    more_is_better: bool


METRICS = {
    "tokens_per_second": Metric("Throughput", "tokens/s", True),
    "requests_per_second": Metric("Requests", "per second", True),
    "first_token_seconds": Metric("First token", "s", False),
    "seconds_per_token": Metric("Each token", "s", False),
    "peak_gpu_memory_mib": Metric("GPU memory", "MiB", False),
}


def data(comparison: Comparison, host: str) -> dict[str, Any]:
    """The JSON file's content, from which the table and the page are made."""
    sound = [variant for variant in comparison.variants if not variant.failure]
    names = [name for name in METRICS if sound and all(name in each for one in sound for each in one.rounds)]
    if "tokens_per_second" in names:
        names.remove("requests_per_second")
    figures = {name: _figures(name, sound) for name in names}
    return {
        "format": 1,
        "host": host,
        "found": comparison.found,
        "metrics": {name: METRICS[name]._asdict() for name in names},
        "variants": [
            {
                **{name: getattr(variant, name) for name in ("name", "release", "differences", "rounds", "failure")},
                "answers": _answers(variant, comparison.found),
                "distances": variant.agreement.sizes if variant.agreement else {},
                "figures": {} if variant.failure else {name: figures[name][variant.name] for name in names},
            }
            for variant in comparison.variants
        ],
    }


def _figures(metric: str, variants: Sequence[Variant]) -> dict[str, dict[str, Any]]:
    """Noise is a share of a figure, so the test is on logarithms, with the spread of all variants pooled."""
    values = {variant.name: [each[metric] for each in variant.rounds] for variant in variants}
    logs = {name: [math.log(max(value, 1e-9)) for value in each] for name, each in values.items()}
    freedom = sum(len(each) - 1 for each in logs.values())
    variance = sum(statistics.variance(each) * (len(each) - 1) for each in logs.values()) / freedom
    critical = _CRITICAL[max(known for known in _CRITICAL if known <= freedom)]
    found: dict[str, dict[str, Any]] = {}
    for name, each in values.items():
        found[name] = {"mean": statistics.mean(each), "spread": statistics.stdev(each), "change": None, "verdict": None}
        if name != BASE and BASE in values:
            gap = statistics.mean(logs[name]) - statistics.mean(logs[BASE])
            noise = max(critical * math.sqrt(variance * (1 / len(each) + 1 / len(logs[BASE]))), LEAST)
            way = "better" if (gap > 0) == METRICS[metric].more_is_better else "worse"
            found[name].update(change=math.expm1(gap), verdict=way if abs(gap) > noise else "within noise")
    return found


def _answers(variant: Variant, found: str) -> str:
    agreement = variant.agreement
    if variant.failure:
        return f"failed: {wording.headline(variant.failure)}"
    if variant.release == found:
        return "it is the release that was found"
    if agreement and "the last good release" in agreement.matches:
        return "agree"
    return ". ".join(agreement.notes) if agreement and agreement.notes else "not compared"


def cell(figure: dict[str, Any]) -> str:
    mean = figure["mean"]
    digits = max(2 - math.floor(math.log10(mean)), 0) if mean else 0
    change = f" ({figure['change']:+.0%}, {figure['verdict']})" if figure["verdict"] else ""
    return f"{mean:.{digits}f} ± {figure['spread']:.{digits}f}{change}"


def table(found: dict[str, Any]) -> list[str]:
    head = ["variant", *(f"{each['title'].lower()} ({each['unit']})" for each in found["metrics"].values()), "answers"]
    rows = [[each["name"], *map(cell, each["figures"].values()), each["answers"]] for each in found["variants"]]
    return tables.aligned([head, *rows])
