"""A review, as the report shows it."""

from __future__ import annotations

from collections import Counter

from .._reports import tables
from .review import Review, Verdict


def lines(review: Review) -> list[str]:
    rows = tables.aligned([[each.verdict.value, each.pack, each.step] for each in review.findings])
    shown = [f"On vLLM {review.version}:"]
    for row, finding in zip(rows, review.findings):
        shown += [row, *(f"    {line}" for detail in finding.details for line in detail.splitlines())]
    return shown


def summary(review: Review, written: list[str]) -> str:
    counts = Counter(finding.verdict for finding in review.findings)
    listed = ", ".join(f"{verdict.value} {counts[verdict]}" for verdict in Verdict if counts[verdict]) or "no step"
    return f"vLLM {review.version}: {listed}" + (f". New pins: {', '.join(written)}" if written else "")
