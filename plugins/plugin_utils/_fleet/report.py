"""The end of every run: one readable line a node, and the same as data."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Mapping

from .rollout import Nodes

LOST = {"failure": "Ansible dropped this host from the run. Its error is above."}
STATUS_COLUMNS = ("node", "gpus", "vllm", "torch", "release", "label", "phase", "server", "commit", "drift")


def _headline(message: str) -> str:
    """A failure's first line, with the first item if that line only introduces a list."""
    first, *rest = message.strip().splitlines() or [""]
    line = f"{first} {rest[0][2:]}" if rest and rest[0].startswith("- ") else first
    return re.sub(r":$", ".", line[:300])


def _failed(node: Mapping[str, Any]) -> tuple[str, str]:
    why = _headline(node["failure"])
    if node.get("unreachable") and "healed" not in node:
        return "unreachable", why
    if "healing_failure" in node:
        return "broken", f"{why} The way back failed too: {_headline(node['healing_failure'])}"
    if "healed" not in node:
        return "failed", why
    if "verify" not in node["healed"]["todo"]:
        return "stopped", f"{why} It had not served before, and has the files that it had."
    return "rolled back", f"{why} It serves release {node['healed']['release']} again, verified."


def _speed(node: Mapping[str, Any]) -> str:
    speed = node.get("speed")
    return (
        f", {speed['tokens_per_second']:g} tokens/s, first token in {speed['first_token_seconds']:g} s" if speed else ""
    )


def _staged(node: Mapping[str, Any], rollout: Mapping[str, Any], check_mode: bool) -> tuple[str, str]:
    staged = node["staged"]
    release = f"release {staged['release']}"
    if not staged["todo"]:
        return "unchanged", release
    if node.get("done"):
        if "verify" not in staged["todo"]:
            tests = "".join(f", the self-test of {name}" for name in node.get("untested", []))
            return "baked", f"{release}. Left out: the checks of the GPUs and the model, verify{tests}"
        return "deployed" if staged.get("is_new") else "restored", release + _speed(node)
    if check_mode:
        builds = "".join(f", would build {each['name']}" for each in staged.get("kernels", []) if not each["built"])
        return "would change", f"{release} ({', '.join(staged['reasons'])}), {len(staged['changes'])} files{builds}"
    if rollout.get("halted"):
        return "held", f"{release} was not started, because more than {rollout['budget']} nodes failed"
    return "rehearsed", f"{release} was not started"


def _outcome(node: Mapping[str, Any], rollout: Mapping[str, Any], check_mode: bool) -> tuple[str, str]:
    if "failure" in node:
        return _failed(node)
    if "staged" in node:
        return _staged(node, rollout, check_mode)
    if "passed" in node:
        return "verified", f"release {node['release']}: {', '.join(node['passed'])}{_speed(node)}"
    if "removed" in node:
        done = "would change" if check_mode else "removed"
        return (
            (done, f"{len(node['removed']['changes'])} files restored")
            if node["removed"]["changed"]
            else ("unchanged", "no service")
        )
    if "written" in node:
        return ("pinned", ", ".join(node["written"])) if node["written"] else ("unchanged", "pinned already")
    return "ok", f"release {node['status']['release']}" if node["status"]["release"] else "never deployed"


def _committed(node: Mapping[str, Any]) -> str | None:
    """The release that the node has at the end of the run, where that is known."""
    if "healing_failure" in node:
        return None
    if "staged" in node and "healed" not in node:
        release: str | None = node["staged"]["release" if node.get("done") else "previous"]
        return release
    return dict(node.get("healed") or node.get("status") or node).get("release")


def _status_row(host: str, node: Mapping[str, Any]) -> list[str]:
    if "status" not in node:
        return [host, _headline(node["failure"])]
    status, facts = node["status"], node["facts"]
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(gpu["name"] for gpu in facts["gpus"]).items())
    cells = [
        host,
        "error" if facts["gpu_error"] else gpus,
        facts["packages"]["vllm"],
        facts["packages"]["torch"],
        status["release"],
        status["label"],
        status["phase"] or "never deployed",
        "running" if status["running"] else "stopped",
        ", ".join(
            commit[:12] + commit[40:] for commit in dict.fromkeys(pack["commit"] for pack in status["packs"]) if commit
        ),
        ", ".join(f"{count} {kind}" for kind, count in Counter(drift["kind"] for drift in status["drift"]).items()),
    ]
    return [cell or "-" for cell in cells]


def _aligned(rows: list[list[str]]) -> list[str]:
    """The last cell of a row runs on, and widens no column."""
    widths = [
        max((len(row[index]) for row in rows if index < len(row) - 1), default=0) for index in range(len(rows[0]))
    ]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def build(nodes: Nodes, rollout: Mapping[str, Any], check_mode: bool) -> dict[str, Any]:
    lost = dict.fromkeys(rollout.get("failed", []), LOST)
    # A host with no outcome at all is in a batch that is yet to come.
    nodes = {host: {**lost.get(host, {}), **node} for host, node in nodes.items() if node or host in lost}
    data: dict[str, dict[str, Any]] = {}
    for host, node in nodes.items():
        result, summary = _outcome(node, rollout, check_mode)
        left_out = node.get("left_out") or node.get("staged", {}).get("left_out", [])
        summary += "".join(f". Optional kernel left out: {_headline(reason)}" for reason in left_out)
        payloads = node.get("staged", {}).get("payloads", [])
        summary += "".join(dict.fromkeys(f". Payload {each['ref']} at {each['commit'][:12]}" for each in payloads))
        data[host] = {
            "result": result,
            "summary": summary,
            "release": _committed(node),
            "left_out": left_out,
            "payloads": payloads,
            **{key: node[key] for key in ("speed", "failure", "healing_failure", "status") if key in node},
        }
    if any("facts" in node for node in nodes.values()):
        rows = [list(STATUS_COLUMNS), *(_status_row(host, node) for host, node in nodes.items())]
    else:
        rows = [[host, entry["result"], entry["summary"]] for host, entry in data.items()]
    failed = [host for host, node in nodes.items() if "failure" in node]
    return {"lines": _aligned(rows), "data": {"label": rollout.get("label"), "failed": failed, "nodes": data}}
