"""From a server's answers to what is wrong with them."""

from __future__ import annotations

import json
from typing import Any, Iterator, Mapping

from ...module_utils._base.errors import FleetError, tail
from .._inputs import expressions
from .._packs import checks

SHOWN = 400


def _summary(document: Mapping[str, Any]) -> str:
    if "processes" in document:
        return json.dumps(document["processes"])[: 2 * SHOWN]
    if isinstance(document.get("output"), str):
        ending = "it ran past its timeout" if document["rc"] is None else f"exit status {document['rc']}"
        return f"{ending}\n{tail(document['output'], 20)}"
    if not isinstance(document.get("status"), int):
        return "; ".join(f"{name}: {_summary(answer)}" for name, answer in document.items())
    content = document["text"] or document["body"] or document["events"][-2:]
    return f"status {document['status']}, {json.dumps(content, ensure_ascii=False)[:SHOWN]}"


def failures(check: Mapping[str, Any], document: Mapping[str, Any]) -> Iterator[str]:
    """At most one problem: later expectations usually only repeat the first that failed."""
    for expression in checks.expectations(check):
        try:
            value = expressions.evaluate(expression, document)
        except FleetError as error:
            value = error
        if value is not True:
            found = (
                f"cannot be evaluated ({value})" if isinstance(value, FleetError) else f"is {json.dumps(value)[:80]}"
            )
            meaning = f"\nThe check: {check['description']}" if check.get("description") else ""
            yield f"Check {check['name']} failed: {expression} {found}.\nThe answer: {_summary(document)}{meaning}"
            return


def speed_problems(
    speed: Mapping[str, float], last_good: Mapping[str, float] | None, limits: Mapping[str, Any]
) -> Iterator[str]:
    rate, floor, drop = speed["tokens_per_second"], limits["min_tokens_per_second"], limits["max_slowdown"]
    if floor is not None and rate < floor:
        yield f"The server decodes {rate:g} tokens a second, and vllm_min_tokens_per_second is {floor:g}."
    if drop is not None and last_good and rate < last_good.get("tokens_per_second", 0) * (1 - drop / 100):
        yield (
            f"The server decodes {rate:g} tokens a second, and the last good release decoded "
            f"{last_good['tokens_per_second']:g}. vllm_max_slowdown allows {drop:g}% less."
        )
