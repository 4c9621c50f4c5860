"""Hosts that form one server: they take one turn, restart together, and fail together."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Sequence

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError, given
from ...module_utils._operations.kept import REJOINS
from ...module_utils._operations.todo import START, Prepared
from ...module_utils._records.release import Rank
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
            node.replica.hosts = [each.host for each in sorted(members, key=lambda each: each.runs_headless)]
            node.replica.kinds = digests.of_value([each.group and each.group[:2] for each in members])
        missing = [host for host in _tied(node, inventory) if host not in by_host]
        if missing and not node.failure:
            node.fail(
                f"It forms one server with {', '.join(missing)}, which this run leaves out, so nothing was stopped. "
                "Give --limit all the hosts of a replica, or none."
            )
    share_failures(nodes)


def restart_together(nodes: Sequence[Outcome]) -> None:
    waiting = {node.host for node in nodes if node.progress is Progress.WAITING}
    only_keys = {node.host for node in nodes if node.prepared and node.prepared.only_keys}
    stopped = {node.host for node in nodes if node.is_passed_over}
    for node in (each for each in nodes if each.replica.hosts and not each.failure):
        if absent := stopped.intersection(node.replica.hosts):
            node.progress, node.replica.stopped_on = Progress.IDLE, min(absent)
        elif waiting.intersection(node.replica.hosts) and not only_keys.issuperset(node.replica.hosts):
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
    node.prepared = replace(prepared, todo=[START], reasons=[REJOINS], only_checks=False)
    node.progress, node.replica.rejoins = Progress.WAITING, True


def share_failures(nodes: Sequence[Outcome]) -> None:
    by_host = {node.host: node for node in nodes}
    for node in nodes:
        share_failure(node, [by_host[host] for host in node.members if host in by_host])


def share_failure(node: Outcome, members: Sequence[Outcome]) -> None:
    first = next((each for each in members if each.failure and not each.failure.is_shared), None)
    if first and first.failure and not node.failure:
        message = f"Its replica failed on {first.host}: {wording.headline(first.failure.message)}"
        node.fail(message, first.way_back.cause)
        given(node.failure).is_shared = True


def refuse_without_all(members: Sequence[Outcome]) -> None:
    lost = [each.host for each in members if each.progress in (Progress.BROKEN, Progress.UNREACHABLE)]
    if lost:
        raise FleetError(f"The replica cannot start without {', '.join(lost)}. Put that right, and deploy again.")


def refuse_mixed(node: Outcome, members: Sequence[Outcome], is_revert: bool) -> None:
    """The nodes would refuse too, and wait for each other until vllm_ready_timeout."""

    def rank_after(member: Outcome) -> Rank | None:
        target = member.way_back.target if is_revert else member.prepared
        return target.rank if target and target.todo else member.snapshot.rank if member.snapshot else None

    ranks = {each.host: rank_after(each) for each in members}
    own = ranks[node.host]
    if own is None:
        return
    # A revert may return to a host that has left the inventory, and whose launcher still waits.
    known = [host for host in own.hosts if host in ranks or not is_revert]
    if others := [host for host in known if (ranks.get(host) or replace(own, parts=[])).parts != own.parts]:
        raise FleetError(
            f"Its release is not the one of the replica that {', '.join(others)} would start, so it was not "
            "started. Deploy what the replica is to serve."
        )
