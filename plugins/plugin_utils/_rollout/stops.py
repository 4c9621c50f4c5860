"""A stopped node may be switched off. So the fleet is told of each stop and its end, and speaks for that node."""

from __future__ import annotations

from typing import Sequence

from ...module_utils._records.service import TICK
from ...module_utils._slot.stops import News, latest
from .outcome import Outcome, Progress


def heard(nodes: Sequence[Outcome]) -> dict[str, News]:
    return latest(each for node in nodes for each in (node.snapshot or node).heard)


def excuse(nodes: Sequence[Outcome]) -> list[Outcome]:
    """Take back the failure of each host that has never answered, and is known to be stopped. Returns those."""
    silent = [node for node in nodes if node.progress is Progress.UNREACHABLE and node.failure and not node.snapshot]
    known = heard(nodes) if silent else {}
    off = [node for node in silent if node.may_be_off and node.host in known and known[node.host].stop]
    for node in off:
        node.failure, node.heard_stop = None, known[node.host].stop
    return off


def news(nodes: Sequence[Outcome]) -> list[News]:
    """What the run has seen, and one of its nodes does not know."""
    known, found = heard(nodes), []
    views = [{each.host: each.stop for each in node.snapshot.heard} for node in listeners(nodes) if node.snapshot]
    for node in nodes:
        is_removed = node.progress is Progress.DONE and not node.snapshot
        if node.progress is Progress.UNREACHABLE or not (node.snapshot or is_removed):
            continue
        before = node.prepared.snapshot.stop if node.prepared else None
        if before != node.stop or any(view.get(node.host) != node.stop for view in views):
            times = [each.time + TICK for each in (before, known.get(node.host)) if each]
            found.append(News(node.host, node.stop, node.stop.time if node.stop else max(times)))
    return found


def listeners(nodes: Sequence[Outcome]) -> list[Outcome]:
    reached = [node for node in nodes if node.progress is not Progress.UNREACHABLE]
    return [node for node in reached if node.snapshot and node.snapshot.release]
