"""The end of every run: one readable line a node, and the same as data."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ...module_utils._operations.todo import VERIFY, Prepared
from ...module_utils._records.service import Intent
from ...module_utils._store import codec
from ...module_utils._verify.agreement import Agreement
from ...module_utils._verify.snapshot import Health
from .._rollout import wording
from .._rollout.outcome import Outcome, Progress
from .._rollout.plan import Plan
from . import tables

NOTABLE = 1.5  # a smaller slowdown may be noise


class Verdict(NamedTuple):
    result: str
    summary: str


def speed(measured: dict[str, float] | None, slowdown: float | None = None) -> str:
    if not measured:
        return ""
    slower = f" ({slowdown:g} times as slow as the last good release)" if slowdown and slowdown >= NOTABLE else ""
    if "request_seconds" in measured:
        return f", a request in {measured['request_seconds']:g} s{slower}"
    return f", {measured['tokens_per_second']:g} tokens/s{slower}, first token in {measured['first_token_seconds']:g} s"


def agreement(found: Agreement | None) -> str:
    if found is None:
        return ""
    agrees = f". It agrees with {found.agrees_with}" if found.agrees_with else ""
    return agrees + "".join(f". {note}" for note in found.notes)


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


def _went_wrong(node: Outcome) -> Verdict:
    why = wording.headline(node.failure) if node.failure else "The deploy failed elsewhere, and was undone."
    then = f" Then: {wording.headline(node.second_failure)}" if node.second_failure else ""
    if node.progress is Progress.UNREACHABLE:
        return Verdict("unreachable", why + then)
    now = f" {wording.serving(node.snapshot)}" if node.snapshot and not node.note else ""
    if node.progress is Progress.BROKEN:
        return Verdict("broken", f"{why} Reverting failed too: {wording.headline(node.second_failure or '')}{now}")
    earlier = node.reverted_to
    if earlier is None or node.snapshot is None or node.snapshot.release != earlier.release:
        return Verdict("failed", why + then + now)
    if VERIFY not in earlier.todo:
        return Verdict("stopped", f"{why} It has no earlier release that could start, and has the files that it had.")
    if node.snapshot.is_available:
        now = f" It serves release {earlier.release} again, verified."
    return Verdict("rolled back", " ".join([why + then + now, *earlier.notes]))


def _unless_well(node: Outcome) -> str:
    seen = node.snapshot
    return (
        f". {wording.serving(seen)}" if seen and seen.health is not Health.NO_SERVER and not seen.is_available else ""
    )


def _removal(node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
    if node.progress is Progress.IDLE:
        return Verdict("unchanged", "no service")
    return Verdict("removed" if plan.rolls else "would change", f"{len(prepared.changes)} files restored")


def _change(node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
    release, what = f"release {prepared.release}", wording.differences(prepared)
    if node.progress is Progress.DONE:
        if VERIFY not in prepared.todo:
            tests = "".join(f", the self-test of {name}" for name in node.untested)
            return Verdict("baked", f"{release}. Left out: the checks of the GPUs and the model, verify{tests}")
        result = "deployed" if node.intent is Intent.DEPLOY else "restored"
        measured = speed(node.speed, node.slowdown) + agreement(node.agreement) + _load(node.load)
        return Verdict(result, f"{release} ({what}){measured}")
    if prepared.only_checks:
        return Verdict("unchanged", f"{release} would be verified again without a restart ({what})")
    if not plan.prepares:
        builds = "".join(f", would build {kernel.name}" for kernel in prepared.unbuilt)
        return Verdict("would change", f"{release} ({what}), {len(prepared.changes)} files{builds}")
    if plan.halted:
        return Verdict("held", f"{release} was not started: {plan.halted}{_unless_well(node)}")
    return Verdict("rehearsed", f"{release} ({what}) was not started")


def _unchanged(node: Outcome, plan: Plan) -> Verdict:
    seen = node.snapshot
    summary = f"release {seen.release}" if seen and seen.release else "never deployed"
    if node.prepared and node.prepared.only_checks:
        summary += f", verified again without a restart ({wording.differences(node.prepared)})"
    if plan.is_resumed and plan.act:
        summary += f". This run only finishes the rollback of {plan.act.label}, which had not reached every node"
    return Verdict("unchanged", summary + _unless_well(node))


def verdict(node: Outcome, plan: Plan) -> Verdict:
    if node.failure or node.reverted_to:
        return _went_wrong(node)
    if node.note:
        return Verdict(node.note.result, node.note.summary)
    if node.prepared and node.intent is Intent.REMOVE:
        return _removal(node, node.prepared, plan)
    if node.prepared and node.prepared.todo:
        return _change(node, node.prepared, plan)
    return _unchanged(node, plan)


def entry(node: Outcome, plan: Plan) -> dict[str, Any]:
    """What is published of one node."""
    result, summary = verdict(node, plan)
    payloads = node.prepared.payloads if node.prepared else []
    summary += "".join(f". {wording.left_out(reason)}" for reason in node.left_out)
    summary = ". ".join([summary.rstrip("."), *node.notes]) if node.notes else summary
    summary += "".join(dict.fromkeys(f". Payload {each['ref']} at {each['commit'][:12]}" for each in payloads))
    seen = None if node.progress is Progress.UNREACHABLE else node.snapshot
    where_known = {
        "failure": node.failure,
        "healing_failure": node.second_failure,
        "status": codec.encode(node.reading.status) if node.reading and not node.prepared else None,
        "log": node.log,
        **(node.note.data if node.note else {}),
        "slowdown": node.slowdown,
        "load": node.load,
        "agreement": node.agreement and {name: getattr(node.agreement, name) for name in ("sizes", "limit", "notes")},
    }
    return {
        "result": result,
        "summary": summary,
        "release": seen.release if seen else node.note.release if node.note else None,
        "health": seen.health.value if seen else None,
        "differences": node.prepared.differences if node.prepared else [],
        "left_out": node.left_out,
        "payloads": payloads,
        "speed": node.speed,
        **{name: value for name, value in where_known.items() if value is not None},
    }


def variable(node: Outcome, plan: Plan) -> dict[str, Any]:
    """`vllm_outcome`, for hooks and for a playbook that uses the role."""
    more: dict[str, Any] = {"untested": node.untested, "seconds": node.seconds, "done": node.progress is Progress.DONE}
    if node.prepared:
        names = ("release", "previous", "kind", "todo", "reasons", "latest", "changes", "kernels", "cached", "payloads")
        more["staged"] = {name: codec.encode(getattr(node.prepared, name)) for name in names}
    if node.reverted_to:
        more["healed"] = {"release": node.reverted_to.release, "todo": node.reverted_to.todo}
    return {**entry(node, plan), **more}


def build(nodes: Sequence[Outcome], plan: Plan) -> dict[str, Any]:
    plan = plan if any(node.intent for node in nodes) else Plan()
    data = {node.host: entry(node, plan) for node in nodes}
    if any(node.facts for node in nodes):
        lines = tables.status(nodes)
    else:
        lines = [f"{node.host} | {line}" for node in nodes for line in (node.log or "").splitlines()]
        for details in dict.fromkeys(tuple(node.note.details) for node in nodes if node.note):
            lines += details
        lines += [""] * bool(lines) + tables.aligned(
            [[host, row["result"], row["summary"]] for host, row in data.items()]
        )
    label = plan.act.label if plan.act and plan.act.intent is Intent.DEPLOY else None
    failed = [node.host for node in nodes if node.failure]
    return {"lines": lines, "data": {"label": label, "failed": failed, "nodes": data}}
