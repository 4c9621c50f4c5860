"""The controller's side of verifying a server: choose the checks, wait for it, and judge its answers."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable, Dict, Optional, Sequence

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._verify.brief import Brief
from ...module_utils._verify.examination import Findings
from .._packs import checks
from . import judge

Check = Dict[str, Any]


@dataclass(frozen=True)
class Limits:
    ready_timeout: float
    min_tokens_per_second: Optional[float] = None
    max_slowdown: Optional[float] = None


def choose(brief: Brief, chosen: list[Check] | None = None) -> list[Check]:
    """By default, those that the release was staged with. Its packs' checks always run too."""
    if chosen is None:
        chosen = checks.resolve(["default"]) if brief.server["is_legacy"] else brief.checks
    sent = ({**check, "tasks": checks.tasks_of(check, brief.server)} for check in chosen + brief.pack_checks)
    return [check for check in sent if check["tasks"]]


def wait(
    findings: Findings,
    again: Callable[[int | None, float], Findings],
    say: Callable[[str], None],
    began: float,
    limit: float,
) -> Findings:
    """The node returns every few seconds, so the operator sees signs of life. `again` takes a pid and a timeout."""
    while not findings.ready:
        waited = time.monotonic() - began
        if waited >= limit:
            raise FleetError(
                f"The server was not ready after {waited:.0f} s. If it was still loading, raise "
                f"vllm_ready_timeout.\nThe end of its log:\n{findings.log}",
                unwell=True,
            )
        last_line = findings.log.rpartition("\n")[2][:160]
        say(f"loading, {waited:.0f} s: {last_line}")
        findings = again(findings.pid, limit - waited)
    return findings


def conclude(findings: Findings, asked: Sequence[Check], limits: Limits) -> list[str]:
    """The names of the checks, if all is well."""
    answered = [(check, answer) for check, answer in zip(asked, findings.answers) if answer is not None]
    problems = [problem for pair in answered for problem in judge.failures(*pair)]
    problems += findings.problems
    if findings.speed and "tokens_per_second" in findings.speed:
        problems += judge.speed_problems(findings.speed, findings.last_good_speed, vars(limits))
    try:
        refuse(f"Release {findings.release} failed verification, although /health answered 200:", problems)
    except FleetError as error:
        raise FleetError(f"{error}\nThe end of its log:\n{findings.log}", unwell=True, **error.details) from None
    return [f"it runs as rank {findings.rank}"] * bool(findings.rank) + [check["name"] for check, __ in answered]
