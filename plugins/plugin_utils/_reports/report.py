"""The end of every run: one readable line a node, and the same as data."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, List, Mapping, Sequence

from ...module_utils._base.errors import FleetError
from ...module_utils._operations.todo import VERIFY
from ...module_utils._records.service import Intent
from ...module_utils._slot.stops import News
from ...module_utils._store import codec
from ...module_utils._verify.agreement import Agreement
from .._inputs.variables import Variables
from .._rollout import verbs, wording
from .._rollout.outcome import Measured, Outcome, Progress, Verdict
from .._rollout.plan import Plan
from . import tables

AGREEMENT = ("works", "not_shown", "matches", "sizes", "limit", "notes", "seconds")


def note(node: Outcome, result: Mapping[str, Any]) -> dict[str, Any]:
    """Take the result of a task that a playbook has run itself."""
    message = str(result.get("msg") or "A task failed. Its error is above.")
    node.heard = codec.decode(List[News], result.get("heard", []))
    if "note" in result:
        node.verdict = codec.decode(Verdict, result["note"])
    if result.get("node_unreachable"):
        node.lose(message)
    elif result.get("failed"):
        node.fail(message)
    elif result.get("failure"):
        node.fail(result["failure"])
    elif "passed" in result:
        agreement = None if result["agreement"] is None else codec.decode(Agreement, result["agreement"])
        node.measured = Measured(result["speed"], agreement=agreement)
        summary = f"release {result['release']}: {', '.join(result['passed'])}{wording.measured(node.measured)}"
        node.verdict = Verdict("verified", summary, result["release"])
    elif node.verdict is None:
        written = ", ".join(result["written"])
        node.verdict = Verdict("pinned", written) if written else Verdict("unchanged", "pinned already")
    return {}


def _went_wrong(node: Outcome) -> Verdict:
    failure, seen, earlier = node.failure, node.snapshot, node.way_back.reached
    why = wording.headline(failure.message) if failure else "The deploy failed elsewhere, and was undone."
    second = wording.headline(failure.then) if failure and failure.then else ""
    then = second and f" Then: {second}"
    if node.progress is Progress.UNREACHABLE:
        if seen is None and not then:  # and no other node knows it to be stopped
            why = f"{why.rstrip('.')}. If it is off on purpose, leave it out with -l '!{node.host}'."
        return Verdict("unreachable", why + then)
    now = f" {wording.serving(seen)}" if seen and not node.verdict else ""
    if node.progress is Progress.BROKEN:
        return Verdict("broken", f"{why} Reverting failed too: {second}{now}")
    if earlier is None or seen is None or seen.release != earlier.release:
        return Verdict("failed", why + then + now)
    if VERIFY not in earlier.todo:
        return Verdict("stopped", f"{why} It has no earlier release that could start, and has the files that it had.")
    if seen.is_available:
        now = f" It serves release {earlier.release} again, verified."
    return Verdict("rolled back", " ".join([why + then + now, *earlier.notes]))


def _unchanged(node: Outcome, plan: Plan) -> Verdict:
    seen = node.snapshot
    summary = f"release {seen.release}" if seen and seen.release else "never deployed"
    if node.stop:
        summary = summary if seen else "it cannot be reached"
        return Verdict("skipped" if verbs.of(node).starts else "unchanged", f"{summary}, {wording.stopped(node.stop)}")
    if node.prepared and node.prepared.only_checks:
        summary += f", verified again without a restart ({wording.differences(node.prepared)})"
    if plan.is_resumed and plan.act:
        summary += f". This run only finishes the rollback of {plan.act.label}, which had not reached every node"
    return Verdict("unchanged", summary + wording.unless_well(seen))


def verdict(node: Outcome, plan: Plan) -> Verdict:
    if node.failure or node.way_back.reached:
        return _went_wrong(node)
    if node.verdict:
        return node.verdict
    if node.replica.stopped_on and not node.stop:
        return Verdict("skipped", f"its replica is stopped on {node.replica.stopped_on}")
    if node.prepared and node.prepared.todo and not node.is_passed_over:
        return verbs.of(node).verdict(node, node.prepared, plan)
    return _unchanged(node, plan)


def entry(node: Outcome, plan: Plan) -> dict[str, Any]:
    """What is published of one node."""
    found, measured, left_out = verdict(node, plan), node.measured, node.kernels.left_out
    payloads = node.prepared.payloads if node.prepared else []
    summary = found.summary + "".join(f". {wording.left_out(reason)}" for reason in left_out)
    summary = ". ".join([summary.rstrip("."), *node.notes]) if node.notes else summary
    summary += "".join(dict.fromkeys(f". Payload {each['ref']} at {each['commit'][:12]}" for each in payloads))
    seen, agreement = None if node.progress is Progress.UNREACHABLE else node.snapshot, measured.agreement
    where_known = {
        "failure": node.failure and node.failure.message,
        "healing_failure": node.failure and node.failure.then,
        "status": codec.encode(node.reading.status) if node.reading and not node.prepared else None,
        **(node.verdict.data if node.verdict else {}),
        "url": _url(node),
        "model": seen.api.model if seen and seen.api else None,
        "slowdown": measured.slowdown,
        "load": measured.load,
        "agreement": agreement and {name: getattr(agreement, name) for name in AGREEMENT},
    }
    return {
        "result": found.result,
        "summary": summary,
        "release": seen.release if seen else node.verdict.release if node.verdict else None,
        "health": seen.health.value if seen else None,
        "differences": node.prepared.differences if node.prepared else [],
        "left_out": left_out,
        "payloads": payloads,
        "speed": measured.speed,
        **{name: value for name, value in where_known.items() if value is not None},
    }


def variable(node: Outcome, plan: Plan) -> dict[str, Any]:
    """`vllm_outcome`, for hooks and for a playbook that uses the role."""
    more = {"untested": node.kernels.untested, "seconds": node.measured.seconds, "done": node.progress is Progress.DONE}
    if node.prepared:
        names = ("release", "previous", "kind", "todo", "reasons", "latest", "changes", "kernels", "cached", "payloads")
        more["staged"] = {name: codec.encode(getattr(node.prepared, name)) for name in names}
    return {**entry(node, plan), **more}


def build(nodes: Sequence[Outcome], plan: Plan, variables: Variables) -> dict[str, Any]:
    takes_turns = any(verbs.of(node).intent for node in nodes)
    plan = plan if takes_turns else Plan()  # an earlier playbook's
    entries = {node.host: entry(node, plan) for node in nodes}
    label = plan.act.label if plan.act and plan.act.intent is Intent.DEPLOY else None
    data: dict[str, Any] = {"label": label, "failed": [node.host for node in nodes if node.failure], "nodes": entries}
    listed = [node for node in nodes if node.failure]
    if any(node.reading and node.reading.facts for node in nodes):
        above = tables.status(nodes)
    elif any(node.events is not None for node in nodes):
        data["history"] = runs = tables.merged_events(nodes)
        above, listed = tables.of_events(runs), [node for node in nodes if node.events is None]
    else:
        details = dict.fromkeys(tuple(node.verdict.details) for node in nodes if node.verdict)
        above, listed = [line for each in details for line in each], list(nodes)
    parts = [above, _results(listed, entries), _addresses(nodes, variables) if takes_turns else []]
    return {"lines": [line for part in parts if part for line in ("", *part)][1:], "data": data}


def _results(nodes: Sequence[Outcome], entries: Mapping[str, Any]) -> list[str]:
    """A line for each node, and below it what was checked, or the rest of its failure.

    A failure that several share is said for the first.
    """
    rows, rests = [], []
    said: dict[str, str] = {}
    for node in nodes:
        summary, rest, failure = entries[node.host]["summary"], [], node.failure
        for sentence in node.measured.agreement.sentences if node.measured.agreement else ():
            rest += [f"{sentence}."] * (f". {sentence}" in summary)
            summary = summary.replace(f". {sentence}", "", 1)
        for message in filter(None, (failure.message, failure.then) if failure else ()):
            if failure and failure.is_shared and message is failure.message:
                summary = summary.replace(wording.headline(message), message.partition(": ")[0] + ".", 1)
            elif said.setdefault(message, node.host) == node.host:
                rest += wording.below_headline(message)
            else:
                summary = summary.replace(wording.headline(message), f"As on {said[message]}.", 1)
        rows.append([node.host, entries[node.host]["result"], summary])
        rests.append([f"    {line}" for line in rest])
    return [line for row, rest in zip(tables.aligned(rows), rests) for line in (row, *rest)]


def _url(node: Outcome) -> str | None:
    api = node.snapshot.api if node.snapshot else None
    return _base_url(api.scheme, api.host, api.port, node.address) if api and node.is_available else None


def _base_url(scheme: str, listening: str, port: int, address: str | None) -> str:
    host = (address or "127.0.0.1") if listening in ("", "0.0.0.0", "::") else listening
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/v1"


def _addresses(nodes: Sequence[Outcome], variables: Variables) -> list[str]:
    """Where clients call each model: at its endpoint, or else at its servers."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes:
        url, router = _url(node), node.settings and node.settings.router_host
        if not (url and node.snapshot and node.snapshot.api):
            continue
        host, is_remote = router or node.host, bool(router or node.address)
        with suppress(FleetError):  # its settings are for the router playbook to refuse
            url = _endpoint(variables.of(router)) if router else url
        is_loopback = re.search(r"//(127\.|localhost|\[::1\])", url)
        found[node.snapshot.api.model][f"{url} on {host}" if is_loopback and is_remote else url] = None
    return [f"Call the model {model} at {tables.some(list(urls))}" for model, urls in found.items()]


def _endpoint(router: Variables) -> str:
    scheme = "https" if router.task_vars.get("vllm_router_certificate") else "http"
    address = str(router.task_vars.get("ansible_host", router.host))
    return _base_url(scheme, router["vllm_router_listen"], router["vllm_router_port"], address)
