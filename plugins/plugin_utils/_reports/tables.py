"""The tables of the status and history playbooks."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Mapping, Sequence

from ...module_utils._operations.status import Status
from ...module_utils._slot import history
from .._rollout import deploys, wording
from .._rollout.outcome import Outcome

NODE_COLUMNS = ["node", "gpus", "vllm", "torch", "release", "label", "phase", "server", "commit", "drift"]
DEPLOY_COLUMNS = ["deploy", "time (UTC)", "nodes", "rollback"]
HISTORY_COLUMNS = ["time (UTC)", "run", "who", "commit", "nodes", "result", "what"]
MAX_DEPLOYS = 10
SHOWN = 3


def aligned(rows: list[list[str]]) -> list[str]:
    """The last cell of a row runs on, and widens no column."""
    columns = range(max(map(len, rows), default=0))
    widths = [max((len(row[index]) for row in rows if index < len(row) - 1), default=0) for index in columns]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def status(nodes: Sequence[Outcome]) -> list[str]:
    lines = aligned([NODE_COLUMNS, *map(_node_row, nodes)])
    lines += [f"{node.host}: {wording.left_out(reason)}" for node in nodes for reason in node.kernels.left_out]
    lines += [f"{node.host}: {wording.stopped(node.stop)}" for node in nodes if node.stop]
    rows = _deploy_rows({node.host: node.reading.status for node in nodes if node.reading})
    return [*lines, "", *aligned([DEPLOY_COLUMNS, *rows])] if rows else lines


def _node_row(node: Outcome) -> list[str]:
    if not (node.reading and node.reading.facts):
        return [node.host, "stopped, and cannot be reached" if node.heard_stop else "-"]
    found, facts, rank = node.reading.status, node.reading.facts, node.reading.snapshot.rank
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(gpu["name"] for gpu in facts["gpus"]).items())
    commits = dict.fromkeys(pack["commit"] for pack in found.packs)
    cells = [
        node.host,
        "error" if facts["gpu_error"] else gpus,
        facts["packages"]["vllm"],
        facts["packages"]["torch"],
        found.release,
        found.label,
        found.phase or "never deployed",
        ("stopped" if found.stop and not found.running else found.health.value)
        + (f", rank {rank.number} of {rank.replica}" if rank else ""),
        ", ".join(commit[:12] + commit[40:] for commit in commits if commit),
        ", ".join(f"{count} {kind}" for kind, count in Counter(drift["kind"] for drift in found.drift).items()),
    ]
    return [cell or "-" for cell in cells]


def _deploy_rows(nodes: dict[str, Status]) -> list[list[str]]:
    """The latest first. The node as it was found is no deploy."""
    rows, labels = [], set()
    for spread in reversed(deploys.spreads({host: node.history for host, node in nodes.items()})):
        label, taken = spread.deploy.label, spread.hosts
        serving = [host for host, deploy in taken.items() if history.top(nodes[host].history) == deploy]
        gone = [host for host, deploy in taken.items() if deploy.release not in nodes[host].releases]
        if len(serving) == len(taken):
            verdict = "current"
        elif gone:
            verdict = f"no longer kept on {some(gone)}"
        elif label in labels:
            verdict = "its label now names a later deploy"
        else:
            was = f"current on {some(serving)}, " if serving else "undone, " * all(d.undone for d in taken.values())
            verdict = f"{was}possible"
        labels.add(label)
        if spread.deploy.time:
            when = wording.moment(spread.deploy.time)
            rows.append([label, when, f"{len(taken)} of {len(nodes)}", verdict])
    return rows[:MAX_DEPLOYS] + [row for row in rows[MAX_DEPLOYS:] if row[-1].endswith(("possible", "current"))]


def some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= SHOWN + 1 else f"{', '.join(names[:SHOWN])} and {len(names) - SHOWN} more"


def merged_events(nodes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Each run once, oldest first, with its part on each node."""
    runs: dict[str, dict[str, Any]] = {}
    noted = [(event, node.host) for node in nodes for event in node.events or ()]
    for event, host in sorted(noted, key=lambda each: each[0].time):
        shared = {name: getattr(event, name) for name in ("time", "verb", "who", "commit", "label", "reason")}
        own = {name: getattr(event, name) for name in ("release", "changes", "failure")}
        run = runs.setdefault(event.id, {**shared, "nodes": {}})
        run["nodes"][host] = {"result": event.result or "not finished", **own}
    return list(runs.values())


def of_events(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = []
    for run in runs:
        cells = [wording.moment(run["time"]), f"{run['verb']} {run['label']}".strip(), run["who"], run["commit"]]
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for host, own in run["nodes"].items():
            texts = (run["reason"], own["changes"], own["failure"])
            alike[own["result"], ". ".join(text.rstrip(".") for text in texts if text)].append(host)
        for (result, what), hosts in alike.items():
            rows.append([*(cell or "-" for cell in cells), some(hosts), result, what])
            cells = [" "] * len(cells)
    return aligned([HISTORY_COLUMNS, *rows]) if rows else ["No node has a history yet."]
