"""The controller's side of verifying a server: choose the checks, wait for it, and judge its answers."""

from __future__ import annotations

import base64
import json
import time
from dataclasses import dataclass, replace
from typing import Any, Callable, Dict, Iterator, Mapping, Optional, Sequence

from ...module_utils._base.errors import FleetError, refuse, tail
from ...module_utils._verify.checks import Brief
from ...module_utils._verify.examination import Findings, Questions
from ...module_utils._verify.reference import Reference
from .._inputs import expressions
from .._packs import checks
from . import references
from .references import Peers

Check = Dict[str, Any]
SHOWN = 400


@dataclass(frozen=True)
class Limits:
    ready_timeout: float
    min_tokens_per_second: Optional[float] = None
    max_slowdown: Optional[float] = None


@dataclass(frozen=True)
class Trusted:
    """Whose answers a server must match, beside those that its node keeps."""

    file: Optional[Reference] = None
    peers: Optional[Peers] = None
    limit: Optional[float] = None

    def added_to(self, questions: Questions) -> Questions:
        if not (self.file and questions.agreement):
            return questions
        return replace(questions, agreement=replace(questions.agreement, ledger_lines=self.file.answers.ledger_lines))

    def problems(self, findings: Findings) -> Iterator[str]:
        own, found = findings.numbers, findings.agreement
        if own and found and self.file:
            yield from references.against_file(self.file, own.baseline, found, self.limit)
        if own and found and self.peers:
            yield from self.peers.against(own, found, self.limit)


def choose(brief: Brief, chosen: list[Check] | None = None) -> list[Check]:
    """By default, those that the release was staged with. Its packs' checks always run too."""
    if chosen is None:
        chosen = checks.resolve(["default"]) if brief.server["is_legacy"] else brief.checks
    sent = [{**check, "tasks": checks.tasks_of(check, brief.server)} for check in chosen + brief.pack_checks]
    for check in [each for each in sent if each.get("feature") == "speech"][:1]:
        check["speech"] = base64.b64encode(checks.SPEECH.read_bytes()).decode()
    return [check for check in sent if check["tasks"]]


def wait(
    findings: Findings,
    questions: Questions,
    ask: Callable[[Questions], Findings],
    say: Callable[[str], None],
    began: float,
) -> Findings:
    """The node returns every few seconds, so the operator sees that the server loads, and which step is next."""
    limit = questions.ready_timeout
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
        findings = ask(replace(questions, pid=findings.pid, ready_timeout=limit - waited))
    answers = findings.answers
    while findings.next_step:
        say(f"verifying {findings.next_step}")
        findings = ask(replace(questions, pid=findings.pid, so_far=replace(findings, answers=[], log="")))
    return replace(findings, answers=answers)


def conclude(findings: Findings, asked: Sequence[Check], limits: Limits, trusted: Trusted | None = None) -> list[str]:
    """The names of the checks, if all is well."""
    answered = [(check, answer) for check, answer in zip(asked, findings.answers) if answer is not None]
    problems = [problem for pair in answered for problem in failures(*pair)]
    problems += findings.problems
    if findings.speed and "tokens_per_second" in findings.speed:
        problems += speed_problems(findings.speed, findings.last_good_speed, limits)
    if trusted and not findings.problems:
        problems += trusted.problems(findings)
    try:
        refuse(f"Release {findings.release} failed verification, although /health answered 200:", problems)
    except FleetError as error:
        raise FleetError(f"{error}\nThe end of its log:\n{findings.log}", unwell=True, **error.details) from None
    if trusted and trusted.peers and findings.numbers:
        trusted.peers.add(findings.numbers)
    return [f"it runs as rank {findings.rank}"] * bool(findings.rank) + [check["name"] for check, __ in answered]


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


def speed_problems(speed: Mapping[str, float], last_good: Mapping[str, float] | None, limits: Limits) -> Iterator[str]:
    rate, floor, drop = speed["tokens_per_second"], limits.min_tokens_per_second, limits.max_slowdown
    if floor is not None and rate < floor:
        yield f"The server decodes {rate:g} tokens a second, and vllm_min_tokens_per_second is {floor:g}."
    if drop is not None and last_good and rate < last_good.get("tokens_per_second", 0) * (1 - drop / 100):
        yield (
            f"The server decodes {rate:g} tokens a second, and the last good release decoded "
            f"{last_good['tokens_per_second']:g}. vllm_max_slowdown allows {drop:g}% less."
        )
