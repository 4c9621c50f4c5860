"""A replica's steps in its turn. Each step ends on all its hosts before the next begins, so none waits for another."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any, Sequence

from ...module_utils._base.errors import FleetError, given
from ...module_utils._operations.calls import Verb
from ...module_utils._operations.revert import Cause
from ...module_utils._operations.todo import START, Prepared
from ...module_utils._records.release import Rank
from ...module_utils._records.service import Intent
from ...module_utils._store import codec
from .._inputs.settings import Hook
from . import replicas
from .link import Link
from .moving import Moving
from .outcome import Outcome, Progress
from .plan import Plan


class MovingRank(Moving):
    """`members` are the outcomes of the replica's hosts as the step begins, with this one's."""

    def __init__(self, node: Outcome, plan: Plan, link: Link, members: Sequence[Outcome]) -> None:
        super().__init__(node, plan, link)
        self.members = members

    def aim(self) -> dict[str, Any] | None:
        """One rank cannot stay on a new release that another has to give up."""
        node = self.node
        if not self.is_reverting:
            return None
        if any(each.is_midway or each.cause is Cause.SERVER for each in self.members):
            node.cause = Cause.SERVER
        if node.cause is not Cause.STEP:
            self._refuse_without_all()
        self._stage_revert()
        return {}

    def leave(self) -> dict[str, Any] | None:
        node = self.node
        node.needs_closing = True
        if not self._goes_on():
            return None
        has_nothing_to_start = self.is_reverting and given(self.target).release is None
        if self._restarts and not has_nothing_to_start:
            self._refuse_mixed()
            self._rejoin()
        if self.is_reverting and not given(self.target).todo:
            self._end_turn()
            return None
        if node.runs_headless and not self.is_reverting:  # so that no other run takes it before the head has stopped
            self.link.ask(Verb.LEAVE, switch=None if self.is_removal else self._switch(given(self.target)))
        takes_requests = node.snapshot and node.snapshot.release and not node.runs_headless
        return self._take_out() if takes_requests or not self._is_headless else None

    def stop_head(self) -> dict[str, Any] | None:
        """Its requests need every rank until they are drained."""
        node = self.node
        node.hook = None
        if not self._goes_on() or node.runs_headless:
            return None
        if self.is_removal:
            return self._remove()
        if START not in given(self.target).todo:
            return None
        self.link.ask(Verb.SWITCH, switch=replace(self._switch(given(self.target)), only_stops=True))
        node.is_midway = True  # not after a refusal, which has stopped nothing
        return {"changed": True}

    def start_rank(self) -> dict[str, Any] | None:
        if not self._goes_on():
            return None
        if self.is_removal:
            return self._remove()
        if not self._is_headless:
            return None
        target = given(self.target)
        self.say(self._headline(target))
        self.node.started = self.link.ask(Verb.SWITCH, switch=self._switch(target))["pid"]
        self.node.is_started = True
        return {"changed": True}

    def switch(self) -> dict[str, Any] | None:
        """Another rank takes on no failure of the head yet: it may have one of its own to tell."""
        if self._is_headless or not self._goes_on():
            return None
        self._switch_and_verify(given(self.target))
        return {"changed": True}

    def verify_rank(self) -> dict[str, Any] | None:
        """Also after the head has failed, since the cause may be in this rank's log."""
        node, target = self.node, self.target
        if not (target and self._is_headless and node.is_started):
            return None
        node.is_started = False
        questions = replace(self._questions(target), pid=node.started)
        if any(each.progress is not node.progress for each in self.members):
            self.link.ask(Verb.EXAMINE, questions=replace(questions, checks=None, ready_timeout=0))
        if not self._goes_on():
            return None
        self._judge(target, questions, self.link.ask(Verb.EXAMINE, questions=questions), time.monotonic())
        return {}

    def admit(self) -> dict[str, Any] | None:
        """All ranks in one step, and only once all are verified, so that they have the same last good release."""
        if not self._goes_on():
            return None
        if self.node.watch and (self._is_headless or not self.settings.has(Hook.PUT_BACK)):
            self.link.ask(Verb.ACCEPT, watch=self.node.watch)
        if not self._is_headless:
            self._admit()
        self.node.is_midway = False
        return {}

    def settle(self) -> dict[str, Any] | None:
        self.node.hook = None
        return super().settle() if self._goes_on() else None

    @property
    def _is_headless(self) -> bool:
        """In the release that it moves to."""
        target = self.target
        return bool(target and target.rank and target.rank.number)

    @property
    def _restarts(self) -> bool:
        if not self.is_reverting:
            return not self.is_removal
        return any(each.reverting_to and START in each.reverting_to.todo for each in self.members)

    def _goes_on(self) -> bool:
        replicas.share_failure(self.node, self.members)
        if self.is_reverting and self._restarts:
            self._refuse_without_all()
        return self.target is not None

    def _refuse_without_all(self) -> None:
        lost = [each.host for each in self.members if each.progress in (Progress.BROKEN, Progress.UNREACHABLE)]
        if lost:
            raise FleetError(f"The replica cannot start without {', '.join(lost)}. Put that right, and deploy again.")

    def _refuse_mixed(self) -> None:
        """The nodes would refuse too, and wait for each other until vllm_ready_timeout."""
        ranks = {each.host: self._rank_after(each) for each in self.members}
        own = ranks[self.node.host]
        if own is None:
            return
        # A revert may return to a host that has left the inventory, and whose launcher still waits.
        known = [host for host in own.hosts if host in ranks or not self.is_reverting]
        if others := [host for host in known if (ranks.get(host) or replace(own, parts=[])).parts != own.parts]:
            raise FleetError(
                f"Its release is not the one of the replica that {', '.join(others)} would start, so it was not "
                "started. Deploy what the replica is to serve."
            )

    def _rank_after(self, member: Outcome) -> Rank | None:
        target = member.reverting_to if self.is_reverting else member.prepared
        return target.rank if target and target.todo else member.snapshot.rank if member.snapshot else None

    def _rejoin(self) -> None:
        node = self.node
        if self.is_reverting and START not in given(self.target).todo:
            node.reverting_to, node.watch = self._staged_again(Intent.REVERT), None
        elif node.rejoins and not self.is_reverting:
            node.prepared = self._staged_again(given(node.intent))

    def _staged_again(self, intent: Intent) -> Prepared:
        return codec.decode(Prepared, self.link.ask(Verb.STAGE_REJOIN, intent=intent))
