"""The steps that run once for all hosts: they decide, and touch no node."""

from __future__ import annotations

from collections import defaultdict
from contextlib import contextmanager
from typing import Any, Collection, Iterator, Mapping

from ...module_utils._base.errors import FleetError, given, refuse
from ...module_utils._operations import claims
from .._inputs.variables import Variables
from . import deploys, replicas, stops, verbs
from . import plan as planning
from .ledger import Ledger
from .outcome import Failure, Outcome, Progress
from .plan import Plan

LOST = "Ansible dropped this host from the run. Its error is above."
NAME_A_MODEL = ("vllm_model", "vllm_model_source", "vllm_command")


class Fleet:
    def __init__(self, ledger: Ledger, task_vars: Mapping[str, Any], hosts: Collection[str], check_mode: bool) -> None:
        """A host that has no outcome yet is in a later batch of a serial play, unless Ansible has dropped it."""
        self.ledger, self.plan, self.check_mode = ledger, ledger.plan(), check_mode
        self.task_vars, self.inventory = task_vars, task_vars.get("groups", {}).get("all", ())
        playing = set(task_vars["ansible_play_hosts"])
        lost = [host for host in task_vars["ansible_play_hosts_all"] if host not in playing]
        known = {host: ledger.outcome(host) for host in (*hosts, *lost)}
        self.nodes = [node or Outcome(host) for host, node in known.items() if node or host in lost]
        for node in self.nodes:
            if node.host in lost and node.progress not in (Progress.ENDED, Progress.BROKEN, Progress.UNREACHABLE):
                node.failure, node.progress = node.failure or Failure(LOST), Progress.ENDED
                node.turn.watch = node.snapshot = None
        for node in stops.excuse(self.nodes):
            ledger.save(node)
        replicas.share_failures(self.nodes)

    def choose_rollback(self) -> dict[str, Any]:
        self.plan = Plan()
        readings = {node.host: node.reading for node in self._sound if node.reading}
        with self._deciding():
            if any(not each.snapshot.stop for each in readings.values()):
                self.plan.act = act = deploys.rollback(readings, given(self._sound[0].settings).rollback_to)
                self.plan.is_resumed = any(each.rollback and each.rollback.id == act.id for each in readings.values())
        return {}

    def choose_peers(self) -> dict[str, Any]:
        """Where the verb has to know of them."""
        first = self.nodes[0]
        wanted = verbs.of(first).peers_wanted(self._sound, first.settings) if first.settings else 0
        self.ledger.save(Plan(peers_wanted=min(wanted, len(self.inventory))))
        return {"hosts": self._left_out() if wanted else []}

    def _left_out(self) -> list[str]:
        """The inventory's other servers in the groups of this batch's."""
        own, variables = set(self.task_vars["ansible_play_batch"]), Variables(self.task_vars)
        groups = [hosts for name, hosts in self.task_vars["groups"].items() if name != "all" and own & set(hosts)]
        near = {host for hosts in groups or [self.inventory] for host in hosts} - own
        return sorted(host for host in near if any(name in variables.of(host).task_vars for name in NAME_A_MODEL))

    def make_plan(self) -> dict[str, Any]:
        self._refuse_clashes()
        replicas.unite(self.nodes, self.inventory)
        so_far, self.plan = self.plan, Plan()
        with self._deciding():
            if self._sound:
                verb, settings = verbs.of(self._sound[0]), next(node.settings for node in self.nodes if node.settings)
                if verb.starts:
                    replicas.restart_together(self.nodes)
                self.plan = verb.make_plan(self._sound, settings, so_far)
                planning.make(self.plan, self.nodes, settings, self.check_mode)
        peers = self._left_out() if any(self.plan.examples_wanted.values()) else []
        has_news = self.plan.rolls and not self.plan.halted and bool(stops.news(self.nodes))
        return {"has_work": planning.has_work(self.plan, self.nodes) or has_news, "peers": peers}

    def next_turn(self) -> dict[str, Any]:
        with self._deciding():
            moving = [node.host for node in planning.next_turn(self.plan, self.nodes)]
            self.plan.is_complete = self.plan.rolls and self._sound == self.nodes
            self.plan.news = stops.news(self.nodes) if self.plan.rolls and not moving else []
        return {
            "moving": moving,
            "watched": [node.host for node in planning.watched(self.plan, self.nodes) if moving],
            "turns_ahead": list(range(planning.turns_ahead(self.plan) if moving else 0)),
            "listeners": self._listeners() if self.plan.news else [],
        }

    def _listeners(self) -> list[str]:
        """The run's own come last, so that the next run finishes one that was killed. A stopped peer may be off."""
        stopped = {host for host, news in stops.heard(self.nodes).items() if news.stop}
        peers = [host for host in self._left_out() if host not in stopped]
        return [*peers, *(node.host for node in stops.listeners(self.nodes))]

    @property
    def _sound(self) -> list[Outcome]:
        return [node for node in self.nodes if not node.failure]

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """What cannot be decided fails every host, so that the run still ends with its report."""
        try:
            yield
        except FleetError as error:
            for node in self._sound:
                node.fail(str(error))
        self.ledger.save(self.plan)
        for node in self.nodes:
            self.ledger.save(node)

    def _refuse_clashes(self) -> None:
        """Several inventory names may be servers of one machine. Fails each that was to change into another's way."""
        claimed = {node.host: node.prepared.claim for node in self.nodes if node.prepared and node.prepared.claim}
        by_machine: dict[str, list[str]] = defaultdict(list)
        for host, claim in claimed.items():
            by_machine[claim.machine].append(host)
        for node in (each for each in self._sound if each.host in claimed and given(each.prepared).todo):
            own = claimed[node.host]
            others = {host: claimed[host] for host in by_machine[own.machine] if host != node.host}
            problems = list(claims.clashes(own, others))
            if own.taken_from not in (None, node.host, *others) and own.taken_from in self.inventory:
                problems.append(
                    f"{own.state_dir} holds the server of {own.taken_from}, on another port or unit. Give each its own "
                    f"vllm_state_dir. If this is one server, take {own.taken_from} out of the inventory."
                )
            try:
                refuse(claims.HEADLINE, problems)
            except FleetError as error:
                node.fail(str(error))
