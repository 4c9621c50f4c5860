"""Which nodes take part in a rollout, in what order, and whether it may go on.

Ansible's own controls do not give this: `max_fail_percentage` starts afresh with each batch, abandons a batch's healthy
hosts in mid-play, and does not see unreachable ones. Here a failure is data, in each host's `vllm_outcome`.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from typing import Any, Iterable, Mapping

from ...module_utils._base.errors import FleetError

Nodes = Mapping[str, Mapping[str, Any]]  # each host's outcome so far, in the inventory's order
NOBODY = "!all"


def _count(value: object, total: int, variable: str, least: int) -> int:
    match = re.fullmatch(r"\s*(\d+)\s*(%?)\s*", str(value))
    if not match or int(match[1]) < least:
        raise FleetError(f"{variable} is {value!r}. Give a whole number of {least} or more, or a percentage like 10%.")
    return max(int(match[1]) * total // 100, least) if match[2] else int(match[1])


def plan(
    nodes: Nodes, label: str | None, budget: object, batch_size: object, lost: Iterable[str], prepare: bool, roll: bool
) -> dict[str, Any]:
    """The plan once every node is staged. Without `prepare` it ends here, and without `roll` after the rehearsal."""
    staged = {host: node["staged"] for host, node in nodes.items() if "staged" in node and "failure" not in node}
    preparing = [host for host, each in staged.items() if prepare and {"build", "rehearse"} & set(each["todo"])]
    lacking = Counter(kernel["key"] for host in preparing for kernel in staged[host]["kernels"] if not kernel["built"])
    holders = {key: host for host in reversed(staged) for key in staged[host].get("cached", []) if key in lacking}
    holders = {key: host for key, host in holders.items() if not _lacks(staged[host], key)}
    rollout: dict[str, Any] = {
        **_name(list(staged.values()), label),
        "budget": _count(budget, len(nodes), "vllm_failure_budget", 0),
        "batch_size": _count(batch_size, len(nodes), "vllm_batch_size", 1),
        "failed": _failed(nodes, lost),
        "waiting": {host: each["kind"] for host, each in staged.items() if each["todo"] and roll},
        "proven": [],
        "shared": [key for key, count in lacking.items() if count > 1 or key in holders],
        "donors": {host: [key for key in holders if holders[key] == host] for host in holders.values()},
        "testers": list({staged[host]["kind"]: host for host in reversed(preparing)}.values()),
    }
    rollout = _with_hosts(rollout)
    rollout["preparing"] = _pattern(
        [host for host in staged if host in rollout["donors"] or host in preparing], rollout
    )
    return rollout


def _name(staged: list[Mapping[str, Any]], label: str | None) -> dict[str, Any]:
    """A run that brings the fleet's latest deploy to further nodes continues it, so that one rollback undoes it all."""
    taken = [each for each in staged if each.get("latest") and each["latest"]["time"]]
    latest = max((each["latest"] for each in taken), key=lambda deploy: deploy["time"], default=None)
    if latest and str(label or latest["label"]) == latest["label"]:
        takers = [each for each in taken if each["latest"]["time"] == latest["time"]]
        spreading = {each["release"] for each in takers}.intersection(
            each["release"] for each in staged if each["todo"]
        )
        if spreading and all(each["latest"]["release"] == each["release"] for each in takers):
            return {"label": latest["label"], "time": latest["time"]}
    now = time.time()
    return {"label": str(label or time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))), "time": round(now, 3)}


def _failed(nodes: Nodes, lost: Iterable[str]) -> list[str]:
    """`lost` are hosts that Ansible has dropped: a variable of theirs was invalid, or a hook could not connect."""
    return [*lost, *(host for host, node in nodes.items() if "failure" in node)]


def _lacks(staged: Mapping[str, Any], key: str) -> bool:
    return any(kernel["key"] == key and not kernel["built"] for kernel in staged["kernels"])


def advance(nodes: Nodes, rollout: Mapping[str, Any], lost: Iterable[str]) -> dict[str, Any]:
    """The plan after the batch `nodes`."""
    failed = _failed(nodes, lost)
    proving = [node for node in nodes.values() if node.get("done")]
    finished = {*failed, *(host for host, node in nodes.items() if node.get("done"))}
    return _with_hosts(
        {
            **rollout,
            "failed": list(dict.fromkeys([*rollout["failed"], *failed])),
            "waiting": {host: kind for host, kind in rollout["waiting"].items() if host not in finished},
            "proven": sorted({*rollout["proven"], *(node["staged"]["kind"] for node in proving)}),
        }
    )


def _with_hosts(rollout: dict[str, Any]) -> dict[str, Any]:
    rollout["halted"] = len(rollout["failed"]) > rollout["budget"]
    # A canary that fails within the budget is followed by another, so each kind has that many candidates.
    seen: Counter[str] = Counter()
    candidates = []
    for host, kind in rollout["waiting"].items():
        if kind not in rollout["proven"] and seen[kind] <= rollout["budget"]:
            candidates.append(host)
            seen[kind] += 1
    rollout["canaries"] = _pattern(candidates, rollout)
    rollout["rest"] = _pattern(list(rollout["waiting"]), rollout)
    return rollout


def _pattern(hosts: list[str], rollout: Mapping[str, Any]) -> list[str]:
    """A play's `hosts`, which must not be empty."""
    return hosts if hosts and not rollout["halted"] else [NOBODY]


def rollback_time(nodes: Nodes, label: str | None) -> float:
    """The moment to which a rollback returns: that of the named deploy, or just before the fleet's latest."""
    statuses = [node["status"] for node in nodes.values() if "status" in node]
    deploys = [deploy for status in statuses for deploy in status["history"]]
    if label:
        times = [deploy["time"] for deploy in deploys if deploy["label"] == str(label)]
        if not times:
            known = ", ".join(
                dict.fromkeys(deploy["label"] for deploy in sorted(deploys, key=lambda each: each["time"]))
            )
            raise FleetError(f"No node took a deploy labelled {label!r}. The labels are: {known or 'none'}.")
        return float(max(times))
    # If the latest deploy died before any node was verified, it is still the one to undo.
    standing = [status["attempt"] for status in statuses if status["attempt"]]
    standing += [deploy for deploy in deploys if deploy["time"] and not deploy["undone"]]
    if not standing:
        raise FleetError("No node has a deploy to undo. Check --limit and vllm_state_dir.")
    standing.sort(key=lambda deploy: deploy["time"])
    latest = standing[-1]["label"]
    # One label may span several runs, as when a deploy is finished later. An older use of it is another deploy.
    while len(standing) > 1 and standing[-2]["label"] == latest:
        standing.pop()
    return float(standing[-1]["time"]) - 0.0005
