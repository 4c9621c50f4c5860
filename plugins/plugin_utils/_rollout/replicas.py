"""Hosts that form one server: they take one turn, restart together, and fail together."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Sequence

from ...module_utils._base import digests
from ...module_utils._operations.rejoin import REASON
from ...module_utils._operations.todo import START, Prepared
from ...module_utils._records.service import Intent
from ...module_utils._verify.snapshot import Health
from . import wording
from .outcome import Outcome, Progress


def unite(nodes: Sequence[Outcome], inventory: Collection[str]) -> None:
    """Once every node is staged. The replica that runs counts as well as the one that is to run."""
    by_host, units = {node.host: node for node in nodes}, {node.host: {node.host} for node in nodes}
    for node in nodes:
        for host in _tied(node, inventory):
            if host in by_host:
                unit = units[node.host] | units[host]
                units.update(dict.fromkeys(unit, unit))
    for node in nodes:
        if len(units[node.host]) > 1:
            members = [each for each in nodes if each.host in units[node.host]]
            node.unit = [each.host for each in sorted(members, key=lambda each: each.runs_headless)]
            node.unit_kinds = digests.of_value([each.group and each.group[:2] for each in members])
        missing = [host for host in _tied(node, inventory) if host not in by_host]
        if missing and not node.failure:
            node.fail(
                f"It forms one server with {', '.join(missing)}, which this run leaves out, so nothing was stopped. "
                "Give --limit all the hosts of a replica, or none."
            )
    share_failures(nodes)
    for node in nodes:
        is_due = any(by_host[host].progress is Progress.WAITING for host in node.unit)
        if is_due and not node.failure and node.intent is not Intent.REMOVE:
            _restart_too(node)


def _tied(node: Outcome, inventory: Collection[str]) -> list[str]:
    """A rank that only waits for its peers is tied to none: they may have gone on without it."""
    seen, wanted = node.snapshot, node.prepared.rank if node.prepared else None
    running = seen.rank.hosts if seen and seen.rank and seen.health is Health.ANSWERS else []
    return list(dict.fromkeys([*(wanted.hosts if wanted else []), *(host for host in running if host in inventory)]))


def _restart_too(node: Outcome) -> None:
    """Its node stages that when its turn comes."""
    seen, prepared = node.snapshot, node.prepared
    if seen is None or (prepared and START in prepared.todo):
        return
    prepared = (
        prepared
        if prepared and prepared.todo
        else replace(prepared or Prepared(seen.release, seen.release, [], [], [], seen), rank=seen.rank)
    )
    node.prepared = replace(prepared, todo=[START], reasons=[REASON], only_checks=False)
    node.progress, node.rejoins = Progress.WAITING, True


def share_failures(nodes: Sequence[Outcome]) -> None:
    by_host = {node.host: node for node in nodes}
    for node in nodes:
        share_failure(node, [by_host[host] for host in node.unit if host in by_host])


def share_failure(node: Outcome, members: Sequence[Outcome]) -> None:
    first = next((each for each in members if each.failure and not each.fails_with_unit), None)
    if first and not node.failure:
        node.fail(f"Its replica failed on {first.host}: {wording.headline(str(first.failure))}", first.cause)
        node.fails_with_unit = True
