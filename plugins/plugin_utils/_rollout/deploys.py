"""Deploys across the fleet: which runs are one deploy, their order, and which one a rollback undoes.

The order comes from the nodes' clocks, and from what they have seen: an act is placed after every act that one of its
nodes knows of. So only two deploys that share no node rest on clocks at all, and never on a controller's.
"""

from __future__ import annotations

import statistics
import time
import uuid
from collections import defaultdict
from typing import Mapping, NamedTuple, Sequence

from ...module_utils._base.errors import FleetError
from ...module_utils._operations.status import Reading
from ...module_utils._operations.todo import Prepared
from ...module_utils._records.phases import Phase
from ...module_utils._records.service import TICK, Act, Deploy, Intent
from ...module_utils._slot import history
from ...module_utils._slot.slot import AS_FOUND

MAX_MARKS = 32


class Spread(NamedTuple):
    """One deploy, and the hosts that took it."""

    deploy: Deploy
    hosts: dict[str, Deploy]

    @property
    def marks(self) -> set[str]:
        return {mark for deploy in self.hosts.values() for mark in deploy.marks}


def spreads(taken: Mapping[str, Sequence[Deploy]]) -> list[Spread]:
    """Oldest first, from each host's deploys."""
    by_id: dict[str, dict[str, Deploy]] = defaultdict(dict)
    for host, deploys in taken.items():
        for deploy in deploys:
            by_id[deploy.id][host] = deploy
    found = (Spread(max(hosts.values(), key=lambda each: each.time), hosts) for hosts in by_id.values())
    return sorted(found, key=lambda each: (each.deploy.time, each.deploy.id))


def _next_time(nodes: Sequence[Prepared | Reading]) -> float:
    clock = statistics.median(node.clock for node in nodes)
    return round(max(clock, *(node.newest_time + 2 * TICK for node in nodes)), 3)


def deploy(nodes: Mapping[str, Prepared], label: str | None) -> Act:
    """A run that brings the latest deploy to further nodes continues it, so that one rollback undoes it all."""
    changing = {host: node for host, node in nodes.items() if node.todo}
    marks = sorted({mark for node in changing.values() if node.release != node.previous for mark in node.marks})[
        :MAX_MARKS
    ]
    for latest in spreads({host: [node.latest] for host, node in nodes.items() if node.latest and node.latest.time})[
        -1:
    ]:
        stands = all(nodes[host].release == taken.release for host, taken in latest.hosts.items())
        spreads_it = any(
            node.is_unfinished
            if host in latest.hosts
            else node.release != node.previous and latest.marks & {*node.marks}
            for host, node in changing.items()
        )
        if stands and spreads_it and label in (None, latest.deploy.label):
            return Act(Intent.DEPLOY, latest.deploy.id, latest.deploy.time, latest.deploy.label, marks)
    when = _next_time(list(nodes.values()))
    return Act(Intent.DEPLOY, _new_id(), when, label or time.strftime("%Y%m%d-%H%M%S", time.gmtime(when)), marks)


def unordered(intent: Intent) -> Act:
    """An act that no rollback has to place."""
    return Act(intent, _new_id(), 0)


def rollback(nodes: Mapping[str, Reading], label: str | None) -> Act:
    """To the latest deploy with that label, or else the undoing of the fleet's latest."""
    when = _next_time(list(nodes.values()))
    if label:
        return Act(Intent.ROLLBACK, _new_id(), when, to=_time_of(label, nodes))
    running = {host: node for host, node in nodes.items() if not node.snapshot.stop}
    standing, unfinished = _standing_in_fleet(nodes, running), _unfinished_rollback(running)
    if unfinished and not (standing and standing[-1].deploy.time > unfinished.time):
        return unfinished
    if not standing:
        raise FleetError("No node has a deploy to undo. Check --limit and vllm_state_dir.")
    undone = [standing.pop()]
    # Runs that did not see each other, as with one --limit after another, have brought one change to different nodes.
    while (
        standing
        and standing[-1].marks & undone[0].marks
        and not any(standing[-1].hosts.keys() & each.hosts for each in undone)
    ):
        undone.append(standing.pop())
    if not any(running.keys() & each.hosts for each in undone):
        raise FleetError(
            f"The latest deploy, {undone[0].deploy.label}, is only on {', '.join(undone[0].hosts)}, which is stopped, "
            "so nothing was changed. Start that and roll back, or name an earlier deploy in vllm_rollback_to."
        )
    if max(node.changed_secrets for node in running.values()) > undone[0].deploy.time:
        before = standing[-1].deploy.label if standing else AS_FOUND
        raise FleetError(
            "The latest deploy changed only keys, secrets or certificates, which a rollback never brings back, so "
            f"nothing was changed. To change them again, deploy. To undo the deploy {undone[0].deploy.label} "
            f"before it, and keep those, add `-e vllm_rollback_to={before}`."
        )
    return Act(Intent.ROLLBACK, _new_id(), when, undone[0].deploy.label, undo=[each.deploy.id for each in undone])


def moved_on(node: Prepared, others: Mapping[str, Prepared]) -> str | None:
    """Names a server of the same model that has taken another deploy, or a rollback, since this one last did."""
    own = node.latest
    for host, other in others.items():
        theirs, is_later = other.latest, other.newest_time > node.newest_time
        is_comparable = is_later and other.snapshot.is_available and is_alike(node, other)
        if own and theirs and is_comparable and theirs.id != own.id and not {*theirs.marks} & {*own.marks}:
            return f"{host} serves the deploy {theirs.label}, and this node {own.label}"
    return None


def is_alike(one: Prepared, other: Prepared) -> bool:
    """Whether both serve one model, by its name or by its content. `one` may have missed its change in a stop."""
    ours, theirs = one.snapshot.api, other.snapshot.api
    models = {other.model, *(other.earlier_models if one.snapshot.stop else ())} - {""}
    return bool(ours and theirs and (ours.model == theirs.model or one.model in models))


def as_of(act: Act, node: Reading) -> float | None:
    """The time to which the rollback takes this node, or None if it has no part in it."""
    if act.to is not None:
        return act.to if node.status.history else None
    times = [deploy.time for deploy in _standing(node) if deploy.id in act.undo]
    if times:
        return min(times) - TICK / 2
    served = history.top(node.status.history)
    was_begun = node.rollback is not None and node.rollback.id == act.id
    is_left_out = node.snapshot.phase in (Phase.DRAINING, Phase.DRAINED, Phase.VERIFIED) and node.status.running
    return served.time if served and (was_begun or is_left_out) else None  # only to put it back in service


def _standing(node: Reading) -> list[Deploy]:
    """A deploy that died before it was verified is still the one to undo."""
    deploys = [*history.standing(node.status.history), node.status.attempt]
    return [deploy for deploy in deploys if deploy and deploy.time]


def _standing_in_fleet(nodes: Mapping[str, Reading], running: Mapping[str, Reading]) -> list[Spread]:
    """A stopped node keeps a deploy that the others have undone, and that must not hold up the next rollback."""
    undone = {deploy.id for node in running.values() for deploy in node.status.history if deploy.undone}
    found = spreads({host: _standing(node) for host, node in nodes.items()})
    return [each for each in found if running.keys() & each.hosts or each.deploy.id not in undone]


def _unfinished_rollback(nodes: Mapping[str, Reading]) -> Act | None:
    """Running a rollback again must finish it, and not undo one deploy more on the nodes that it had reached."""
    acts = [node.rollback for node in nodes.values() if node.rollback]
    latest = max(acts, key=lambda act: (act.time, act.finished), default=None)
    return latest if latest and latest.undo and not latest.finished else None


def _time_of(label: str, nodes: Mapping[str, Reading]) -> float:
    known = [each.deploy for each in spreads({host: node.status.history for host, node in nodes.items()})]
    times = [deploy.time for deploy in known if deploy.label == label]
    if not times:
        labels = ", ".join(dict.fromkeys(deploy.label for deploy in known))
        raise FleetError(f"No node took a deploy labelled {label!r}. The labels are: {labels or 'none'}.")
    return max(times)


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
