"""The steps that run once for all hosts: they decide, and touch no node."""

from __future__ import annotations

from typing import Any, Callable, Collection, Sequence

from ...module_utils._base.errors import FleetError
from ...module_utils._records.service import Intent
from . import deploys, machines, replicas
from . import plan as planning
from .ledger import Ledger
from .outcome import Outcome, Progress
from .plan import Plan

LOST = "Ansible dropped this host from the run. Its error is above."


class Fleet:
    def __init__(self, ledger: Ledger, hosts: Sequence[str], lost: Sequence[str]) -> None:
        """Ansible has dropped the `lost` ones. A host that has no outcome yet is in a later batch of a serial play."""
        self.ledger, self.plan = ledger, ledger.plan()
        known = {host: ledger.outcome(host) for host in (*hosts, *lost)}
        self.nodes = [node or Outcome(host) for host, node in known.items() if node or host in lost]
        for node in self.nodes:
            if node.host in lost and node.progress not in (Progress.ENDED, Progress.BROKEN, Progress.UNREACHABLE):
                node.failure, node.progress, node.watch, node.snapshot = (
                    node.failure or LOST,
                    Progress.ENDED,
                    None,
                    None,
                )
        replicas.share_failures(self.nodes)

    def choose_rollback(self) -> dict[str, Any]:
        self.plan = Plan()
        readings = {node.host: node.reading for node in self.nodes if node.reading and not node.failure}
        label = next((node.settings.rollback_to for node in self.nodes if node.settings), None)

        def choose() -> None:
            self.plan.act = act = deploys.rollback(readings, label)
            self.plan.is_resumed = any(each.rollback and each.rollback.id == act.id for each in readings.values())

        return self._deciding(choose if readings else None)

    def make_plan(self, check_mode: bool, inventory: Collection[str]) -> dict[str, Any]:
        machines.refuse_clashes(self.nodes, inventory)
        replicas.unite(self.nodes, inventory)
        sound = [node for node in self.nodes if not node.failure]
        intent = sound[0].intent if sound else None
        if intent is not Intent.ROLLBACK:
            self.plan = Plan()

        def make() -> None:
            settings = next(node.settings for node in self.nodes if node.settings)
            if intent is Intent.DEPLOY:
                prepared = {node.host: node.prepared for node in sound if node.prepared}
                self.plan.act = deploys.deploy(prepared, settings.label)
            elif intent is Intent.REMOVE:
                self.plan.act = deploys.removal()
            planning.make(self.plan, self.nodes, settings, check_mode)

        self._deciding(make if sound else None)
        return {"has_work": planning.has_work(self.plan, self.nodes)}

    def next_turn(self) -> dict[str, Any]:
        chosen = planning.next_turn(self.plan, self.nodes)
        moving = [node.host for node in chosen]
        self._save()
        return {
            "moving": moving,
            "ranks": [node.host for node in chosen if node.unit],
            "watched": [node.host for node in planning.watched(self.plan, self.nodes) if moving],
            "turns_ahead": list(range(planning.turns_ahead(self.plan, self.nodes) if moving else 0)),
            "is_complete": self.plan.rolls and not any(node.failure for node in self.nodes),
        }

    def _deciding(self, decide: Callable[[], None] | None) -> dict[str, Any]:
        """What cannot be decided fails every host, so that the run still ends with its report."""
        try:
            if decide:
                decide()
        except FleetError as error:
            for node in self.nodes:
                if not node.failure:
                    node.fail(str(error))
        self._save()
        return {}

    def _save(self) -> None:
        self.ledger.save(self.plan)
        for node in self.nodes:
            self.ledger.save(node)
