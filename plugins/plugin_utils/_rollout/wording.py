"""Sentences about a node, for progress lines and the report."""

from __future__ import annotations

import re
import time
from dataclasses import replace

from ...module_utils._operations.edits import AS_FOUND
from ...module_utils._operations.status import Status
from ...module_utils._operations.todo import Prepared
from ...module_utils._records.phases import Phase
from ...module_utils._records.service import Stop
from ...module_utils._verify.agreement import Agreement
from ...module_utils._verify.snapshot import Health, Snapshot
from .outcome import Measured

HEADLINE = 300  # characters
SHOWN = 3  # differences of one kind
NOTABLE = 1.5  # a smaller slowdown may be noise


def _split(message: str) -> tuple[str, list[str]]:
    first, *rest = message.strip().splitlines() or [""]
    return (f"{first} {rest[0][2:]}", rest[1:]) if rest and rest[0].startswith("- ") else (first, rest)


def headline(message: str, longest: int | None = HEADLINE) -> str:
    """A failure's first line, with the first item if that line only introduces a list."""
    return re.sub(r":$", ".", _split(message)[0][:longest])


def below_headline(message: str) -> list[str]:
    first, rest = _split(message)
    return [f"...{first[HEADLINE:]}"] * (len(first) > HEADLINE) + rest


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def stopped(stop: Stop) -> str:
    return f"stopped by {stop.who} at {moment(stop.time)} UTC{f' ({stop.reason})' if stop.reason else ''}"


def left_out(reason: str) -> str:
    return f"Optional kernel left out: {headline(reason).rstrip('.')}"


def differences(prepared: Prepared) -> str:
    """Every flag, variable and pack, and the first few packages and files."""
    if prepared.snapshot.stop and prepared.todo:
        prepared = replace(prepared, reasons=["it was stopped"])
    named = [text for text in prepared.differences if not text.startswith(("package ", "file "))]
    for kind in ("package", "file"):
        found = [text for text in prepared.differences if text.startswith(f"{kind} ")]
        more = len(found) - SHOWN
        named += found[:SHOWN] + [f"{more} more {kind}{'s' * (more > 1)}"] * (more > 0)
    said = ("new release", "secrets changed") if named else ()
    return ", ".join([*(reason for reason in prepared.reasons if reason not in said), *named])


def measured(found: Measured) -> str:
    return _speed(found.speed, found.slowdown) + _agreement(found.agreement) + _load(found.load)


def _speed(figures: dict[str, float] | None, slowdown: float | None) -> str:
    if not figures:
        return ""
    slower = f" ({slowdown:g} times as slow as the last good release)" if slowdown and slowdown >= NOTABLE else ""
    if "request_seconds" in figures:
        return f", a request in {figures['request_seconds']:g} s{slower}"
    return f", {figures['tokens_per_second']:g} tokens/s{slower}, first token in {figures['first_token_seconds']:g} s"


def _agreement(found: Agreement | None) -> str:
    return "".join(f". {each}" for each in found.sentences) if found else ""


def _load(figures: dict[str, float] | None) -> str:
    if not figures:
        return ""
    formats = {
        "prompt_tokens": "prompts of up to {:.0f} tokens",
        "tokens_per_second": "{:.1f} tokens/s in all",
        "first_token_seconds": "first token in {:.3g} s",
        "seconds_per_token": "{:.3g} s a token",
        "peak_gpu_memory_mib": "at most {:.0f} MiB on a GPU",
    }
    known = "".join(f", {text.format(figures[name])}" for name, text in formats.items() if name in figures)
    return f". It answered {figures['requests']:g} requests, {figures['concurrency']:g} at a time{known}"


def _ill(health: Health) -> str:
    return health.value if health is Health.SILENT else f"is {health.value}"


def serving(seen: Snapshot) -> str:
    if seen.health is Health.NO_SERVER:
        return "It has no server."
    if seen.stop and seen.phase is Phase.KEPT_DOWN:
        return f"It stays {stopped(seen.stop)}."
    if seen.release is None:
        return "Its hand-started server " + (
            "was not touched." if seen.health is Health.ANSWERS else f"{_ill(seen.health)}."
        )
    if seen.health is not Health.ANSWERS:
        return f"It has release {seen.release}, and its server {_ill(seen.health)}."
    if seen.is_available:
        return f"It serves release {seen.release}."
    return f"It runs release {seen.release}, and is not back in service: its phase is '{seen.phase.value}'."


def unless_well(seen: Snapshot | None) -> str:
    return f". {serving(seen)}" if seen and seen.health is not Health.NO_SERVER and not seen.is_available else ""


def status_problem(status: Status, fail_on_drift: bool) -> str | None:
    problems = []
    if status.stop and (status.running or status.phase != Phase.STOPPED.value):
        problems.append(f"It was {stopped(status.stop)}, and a stop or start has not finished. Run either again.")
    elif status.health.is_ill and not status.stop:
        held = f" The run of {status.held_by} has the node, or had it when it died." if status.held_by else ""
        problems.append(
            f"The server {_ill(status.health)}. The logs playbook shows why, and a deploy restarts it.{held}"
        )
    drift = [each for each in status.drift if each["kind"] != AS_FOUND]
    if drift and fail_on_drift:
        files = "".join(f"\n- {each['path']} was {each['kind']}" for each in drift)
        problems.append(f"Files have drifted. A deploy repairs patched ones, and a reinstall the others:{files}")
    return "\n".join(problems) or None
