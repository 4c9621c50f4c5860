"""Which nodes take part in a rollout, in what order, and whether it may go on.

Ansible's own controls do not give this: `max_fail_percentage` starts afresh with each batch, abandons a batch's healthy
hosts in mid-play, and does not see unreachable ones. Here a failure is data, in each host's outcome.

What is counted and chosen is a server, for which a replica's first host stands.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Dict, List, Optional, Sequence

from ...module_utils._base.errors import given
from ...module_utils._operations import todo
from ...module_utils._operations.todo import Prepared
from ...module_utils._records.calls import Cause
from ...module_utils._records.service import Act, Intent
from ...module_utils._slot.stops import News
from .._inputs.settings import Settings, count
from . import deploys
from .outcome import Failure, Outcome, Progress

EXAMPLES = 3  # of each configuration


@dataclass
class Plan:
    act: Optional[Act] = None
    is_resumed: bool = False  # it finishes an earlier rollback
    budget: int = 0
    batch_size: int = 1
    min_available: str = "0"
    counts_by_model: bool = False  # for that. Otherwise the run's nodes count as one pool, whose model may change.
    undoes: bool = False  # once the budget is spent
    has_canaries: bool = True
    prepares: bool = False
    rolls: bool = False
    halted: Optional[str] = None  # why
    turns: int = 0  # so far
    turns_left: int = 0  # after this one, if nothing more fails
    is_complete: bool = False  # the act has reached every node, or will
    is_for_good: bool = False  # no server that it stops comes back
    peers_wanted: float = 0  # servers that --limit leaves out, and that count all the same
    peers: Dict[str, Prepared] = field(default_factory=dict)
    silent_peers: int = 0
    shared: List[str] = field(default_factory=list)  # kernels that several nodes need
    donors: Dict[str, List[str]] = field(default_factory=dict)
    examples: List[str] = field(default_factory=list)  # idle nodes whose answers new servers must match
    examples_wanted: Dict[str, int] = field(default_factory=dict)  # by configuration, from outside --limit
    news: List[News] = field(default_factory=list)  # of stops, for the fleet
    testers: List[str] = field(default_factory=list)  # whose GPU may meet an untried kernel


def make(plan: Plan, nodes: Sequence[Outcome], settings: Settings, check_mode: bool) -> None:
    """Complete `plan`, once every node is staged."""
    total = len(_leads(nodes))
    plan.budget = count(settings.failure_budget, total, 0)
    plan.batch_size = count(settings.batch_size, total, 1)
    plan.min_available = settings.min_available
    plan.prepares, plan.rolls = not check_mode, not (check_mode or settings.rehearse_only)
    _share_kernels(plan, nodes)
    _choose_examples(plan, nodes, settings)
    if not _has_halted(plan, nodes):
        _batch(plan, nodes, _with(Progress.WAITING, _leads(nodes)))  # what can be refused now is not built first


def _leads(nodes: Sequence[Outcome]) -> list[Outcome]:
    return [node for node in nodes if node.leads]


def _whole(leads: Sequence[Outcome], nodes: Sequence[Outcome]) -> list[Outcome]:
    """With the other hosts of their replicas."""
    others = {host for lead in leads for host in lead.members[1:]}
    return [*leads, *(node for node in nodes if node.host in others)]


def _with(progress: Progress, nodes: Sequence[Outcome]) -> list[Outcome]:
    return [node for node in nodes if node.progress is progress]


def _choose_examples(plan: Plan, nodes: Sequence[Outcome], settings: Settings) -> None:
    is_deploy = plan.act is not None and plan.act.intent is Intent.DEPLOY
    compares = settings.agreement.value and not settings.expect_change  # which may be meant for one node alone
    if not (is_deploy and plan.rolls and compares and _with(Progress.WAITING, nodes)):
        return
    chosen: Counter[str] = Counter()
    for node in _with(Progress.IDLE, _leads(nodes)):
        if node.prepared and node.is_available and chosen[node.prepared.configuration] < EXAMPLES:
            chosen[node.prepared.configuration] += 1
            plan.examples.append(node.host)
    for node in _with(Progress.WAITING, _leads(nodes)):
        prepared = given(node.prepared)
        is_new = not (node.is_available and prepared.latest and prepared.latest.time)
        if is_new and todo.VERIFY in prepared.todo:
            plan.examples_wanted[prepared.configuration] = EXAMPLES - chosen[prepared.configuration]


def _share_kernels(plan: Plan, nodes: Sequence[Outcome]) -> None:
    staged = {node.host: node.prepared for node in nodes if node.prepared and not node.failure}
    unbuilt = {host: {kernel.key for kernel in prepared.unbuilt} for host, prepared in staged.items()}
    lacking = Counter(key for keys in unbuilt.values() for key in keys)
    holders = {
        key: host
        for host in reversed(staged)
        for key in staged[host].cached
        if key in lacking and key not in unbuilt[host]
    }
    plan.shared = [key for key, nodes_lacking in lacking.items() if nodes_lacking > 1 or key in holders]
    plan.donors = {host: [key for key in holders if holders[key] == host] for host in holders.values()}
    rehearsing = [node for node in nodes if node.host in staged and todo.REHEARSE in staged[node.host].todo]
    in_order = sorted(rehearsing, key=lambda node: node.is_available)
    plan.testers = list({node.group: node.host for node in reversed(in_order)}.values())


def _has_halted(plan: Plan, nodes: Sequence[Outcome]) -> bool:
    failed = sum(node.failure is not None for node in _leads(nodes))
    if failed > plan.budget and not plan.halted:
        plan.halted = f"{failed} node{'s' * (failed > 1)} failed, and vllm_failure_budget allows {plan.budget}"
    return plan.halted is not None


def has_work(plan: Plan, nodes: Sequence[Outcome]) -> bool:
    if plan.halted:
        return plan.rolls and bool(_to_undo(plan, nodes))
    is_rollback = plan.act is not None and plan.act.intent is Intent.ROLLBACK  # which every node is told to finish
    return plan.prepares and (bool(_with(Progress.WAITING, nodes)) or is_rollback)


def next_turn(plan: Plan, nodes: Sequence[Outcome]) -> list[Outcome]:
    """Give the turn to the nodes that move next. Those that have failed always come first."""
    reverting = _with(Progress.FAILING, nodes)
    if plan.rolls and _has_halted(plan, nodes) and not reverting:
        reverting = _whole(_batch(plan, nodes, _to_undo(plan, nodes)), nodes)
        for node in reverting:
            node.way_back.cause, node.way_back.before_undo = Cause.UNDO, node.progress
    for node in reverting:
        node.progress, node.turn.is_canary = Progress.REVERTING, False
    moving = [] if reverting or plan.halted or not plan.rolls else _advance(plan, nodes)
    if not (reverting or moving) and plan.rolls and plan.halted and _to_undo(plan, nodes):
        return next_turn(plan, nodes)  # a refusal has just halted it
    plan.turns += bool(reverting or moving)
    left = _to_undo(plan, nodes) if plan.halted else _with(Progress.WAITING, _leads(nodes))
    plan.turns_left = math.ceil(len(left) / plan.batch_size)
    return reverting or moving


def _advance(plan: Plan, nodes: Sequence[Outcome]) -> list[Outcome]:
    waiting = _with(Progress.WAITING, _leads(nodes))
    first = [node for node in waiting if not node.is_available] or waiting
    proven = {node.group for node in _with(Progress.DONE, _leads(nodes))}
    canaries = [node for node in first if plan.has_canaries and node.group not in proven][:1]
    # A node whose configuration is unproven waits to be a canary, and never joins a batch.
    candidates = canaries or [node for node in waiting if not plan.has_canaries or node.group in proven]
    moving = _whole(_batch(plan, nodes, candidates), nodes)
    for node in moving:
        node.progress, node.turn.is_canary = Progress.MOVING, bool(canaries)
    return moving


def _to_undo(plan: Plan, nodes: Sequence[Outcome]) -> list[Outcome]:
    """Also the nodes that took this deploy in an earlier run, unless it has only failed on nodes that are new."""
    if not (plan.undoes and plan.act and plan.turns):  # a failure in preparation shows nothing about the release
        return []
    act = plan.act
    replaced = (node.prepared.latest for node in nodes if node.failure and node.prepared)
    reaches_back = any(latest and latest.time for latest in replaced)

    def has_it(node: Outcome) -> bool:
        if node.prepared is None or node.way_back.before_undo:
            return False
        took_it_earlier = node.prepared.latest is not None and node.prepared.latest.id == act.id
        if took_it_earlier and not reaches_back:
            return False
        if node.progress in (Progress.IDLE, Progress.WAITING):
            return took_it_earlier
        is_resting = node.progress in (Progress.DONE, Progress.ENDED)
        return is_resting and node.turn.watch is not None and node.turn.watch.release == node.prepared.release

    return list(filter(has_it, _leads(nodes)))


def _without(plan: Plan, nodes: Sequence[Outcome], leaving: list[Outcome], of: Outcome) -> tuple[int, int]:
    """How many servers of the pool of `of` would serve without those that are leaving, and how many have to."""

    def counts(other: Prepared | None) -> bool:
        return deploys.is_alike(of.prepared, other) if plan.counts_by_model and of.prepared and other else True

    gone = {node.host for node in leaving}
    serving = [node.is_available and node.host not in gone for node in _leads(nodes) if counts(node.prepared)]
    serving += [peer.snapshot.is_available for peer in plan.peers.values() if counts(peer)]
    return sum(serving), count(plan.min_available, len(serving) + plan.silent_peers, 0, math.ceil)


def _batch(plan: Plan, nodes: Sequence[Outcome], candidates: list[Outcome]) -> list[Outcome]:
    """As many as may move at once. Nodes that are down come first, and cost nothing."""
    down, serving = ([node for node in candidates if node.is_available is wanted] for wanted in (False, True))
    staying = [
        node for node in serving if node.progress is Progress.WAITING and node.prepared and node.prepared.only_keys
    ]
    spare: list[Outcome] = []
    needed: list[Outcome] = []
    for node in serving:
        left, least = _without(plan, nodes, [*spare, node], node)
        (spare if left >= least else needed).append(node)
        if len(spare) == plan.batch_size and not plan.is_for_good:
            break
    batch = [*down, *(staying or spare)][: plan.batch_size]
    if plan.is_for_good and needed:  # stopping some of them would help nobody
        batch = []
    if candidates and not batch:
        left, least = _without(plan, nodes, serving if plan.is_for_good else needed[:1], needed[0])
        why = f"that would leave {left} of these nodes serving, and vllm_min_available is {least}"
        what = "The deploy was not undone here" if plan.halted else "Its server was not stopped"
        way_on = "stop fewer nodes" if plan.is_for_good else "bring more nodes into the run"
        for node in _whole(candidates if plan.halted or plan.is_for_good else candidates[:1], nodes):
            node.failure = node.failure or Failure(f"{what}: {why}. Lower that, or {way_on}.")
            node.progress, node.way_back.before_undo = Progress.ENDED, node.progress
        plan.halted = plan.halted or why
    return batch


def watched(plan: Plan, nodes: Sequence[Outcome]) -> list[Outcome]:
    """Those to look at after this turn: the servers that the run has started, and all if their number matters."""
    resting = [
        node for node in nodes if node.progress in (Progress.DONE, Progress.ENDED, Progress.WAITING, Progress.IDLE)
    ]
    has_minimum = count(plan.min_available, 1, 0, math.ceil) > 0
    return [node for node in resting if node.turn.watch or (has_minimum and node.snapshot and not node.stop)]


def turns_ahead(plan: Plan) -> int:
    """How many turns to queue. It doubles, so that a halt wastes no more of them than were used."""
    return min(plan.turns, 1 + plan.turns_left)
