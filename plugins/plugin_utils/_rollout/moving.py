"""A host's steps in its turn: the same for every verb and for a revert, and for a host alone as for a replica's.

Each step ends on all of a replica's hosts before the next begins, so none waits for another.
"""

from __future__ import annotations

import time
from dataclasses import replace

from ...module_utils._base.blanking import Blanker
from ...module_utils._base.errors import given
from ...module_utils._operations import acceptance, kept, revert, status, switch
from ...module_utils._operations.todo import START, VERIFY, Prepared
from ...module_utils._records.calls import Cause, Revert, Switch, Watch
from ...module_utils._records.phases import Phase
from ...module_utils._records.service import Intent, Stop
from ...module_utils._slot import secrets
from ...module_utils._verify.examination import SIGN_OF_LIFE, Findings, Questions
from .._inputs import loads
from .._inputs.settings import Hook
from .._judge import verification
from . import replicas, sentry
from .link import Link
from .outcome import Progress
from .verbs import Result, Verb

SETTLE_SECONDS = 2.0  # every server is watched for this long once it is in service
LOOKS_A_SENTRY_COSTS = 2
MOST_SENTRIES = 5  # for one host. Where they do not last, looks are cheaper.
CHANGED = {"changed": True}


class Moving:
    """Each public method is a step of the role, as those of a verb are."""

    def __init__(self, verb: Verb) -> None:
        self.verb, self.node, self.plan, self.link = verb, verb.node, verb.plan, verb.link
        self.settings, self.say, self.turn, self.replica = verb.settings, verb.say, verb.node.turn, verb.node.replica
        self.members = verb.ledger.members(self.node)  # as the step begins

    def aim(self) -> Result:
        """At the last good release, after a failure. One rank cannot stay on a release that another has to give up."""
        node, prepared, act = self.node, given(self.node.prepared), given(self.plan.act)
        if not self._is_reverting:
            return None
        if any(each.replica.is_midway or each.way_back.cause is Cause.SERVER for each in self.members):
            node.way_back.cause = Cause.SERVER
        if node.way_back.cause is not Cause.STEP:
            replicas.refuse_without_all(self.members)
        had_it = prepared.latest is not None and prepared.latest.id == act.id and not prepared.is_unfinished
        asked = Revert(prepared.release, act.id, node.way_back.cause, had_it, self._stop_to_return_to)
        target = self.link.ask(revert.stage_revert, asked)
        node.way_back.target, node.snapshot = target, target.snapshot
        if target.todo:
            self.turn.watch = None
        return {}

    def leave(self) -> Result:
        self.turn.needs_closing = True
        if not self._goes_on():
            return None
        if self._restarts and self._target.release is not None:
            replicas.refuse_mixed(self.node, self.members, self._is_reverting)
            self._rejoin()
        if self._is_reverting and not self._target.todo:
            may_be_in = self._stop_to_return_to and self.node.stop and not self.node.runs_headless
            self.turn.hook = Hook.TAKE_OUT if may_be_in and self.settings.has(Hook.TAKE_OUT) else None
            self._end_turn()
            return None
        has_hook = self._needs_taking_out()
        # A rank is taken now, so that no other run takes it before its head has stopped.
        if has_hook or (self.node.runs_headless and not self._is_reverting):
            self._noting().ask(switch.leave, None if self._ends else self._switch())
        self.turn.hook = Hook.TAKE_OUT if has_hook else None
        return CHANGED if has_hook else None

    def stop_head(self) -> Result:
        """Its requests need every rank until they are drained. A host alone stops in its switch."""
        if not self._goes_on() or self.node.runs_headless:
            return None
        if self._ends:
            return self._end()
        if len(self.members) == 1 or START not in self._target.todo:
            return None
        self._noting().ask(switch.switch, replace(self._head_switch(), only_stops=True), None)
        self.replica.is_midway = True  # not after a refusal, which has stopped nothing
        return CHANGED

    def switch_rank(self) -> Result:
        if not self._goes_on():
            return None
        if self._ends:
            return self._end()
        if not self._is_headless:
            return None
        self.say(self._headline())
        self.replica.started, self.replica.is_started = (
            self._noting().ask(switch.switch, self._switch(), None).pid,
            True,
        )
        return CHANGED

    def switch(self) -> Result:
        """Another rank takes on no failure of the head yet: it may have one of its own to tell."""
        if self._is_headless or not self._goes_on():
            return None
        self.say(self._headline())
        questions, began = self._questions(), time.monotonic()
        switched = self._noting().ask(
            switch.switch, self._head_switch(), None if questions.checks is None else questions
        )
        self.node.measured.seconds = self.node.measured.seconds or switched.seconds
        self._judge(questions, switched.findings, began)
        return CHANGED

    def verify_rank(self) -> Result:
        """Also after the head has failed, since the cause may be in this rank's log."""
        if not (self._is_headless and self.replica.is_started):
            return None
        self.replica.is_started = False
        questions = replace(self._questions(), pid=self.replica.started)
        if any(each.progress is not self.node.progress for each in self.members):
            self.link.ask(acceptance.examine, replace(questions, checks=None, ready_timeout=0))
        if not self._goes_on():
            return None
        self._judge(questions, None, time.monotonic())
        return {}

    def admit(self) -> Result:
        """All ranks in one step, and only once all are verified, so that they have the same last good release."""
        if not self._goes_on():
            return None
        has_hook = self.settings.has(Hook.PUT_BACK) and not self._is_headless
        if self.turn.watch is None:
            self._end_turn()
        elif has_hook or len(self.members) > 1:  # otherwise settling does it
            self.link.ask(acceptance.accept, self.turn.watch)
            self.turn.hook = Hook.PUT_BACK if has_hook else None
        self.replica.is_midway = False
        return {}

    def settle(self) -> Result:
        watch = self.turn.watch
        if not self._goes_on() or watch is None:
            return None
        remaining = max(SETTLE_SECONDS, self.settings.soak_seconds if self.turn.is_canary and self._tries else 0)
        while remaining > SIGN_OF_LIFE:
            self.say(f"in service, and watched for another {remaining:.0f} s")
            self._settle(replace(watch, seconds=SIGN_OF_LIFE, lets_go=False))
            remaining -= SIGN_OF_LIFE
        settled = self._settle(replace(watch, seconds=remaining), self._noting(self.verb.done))
        self.turn.needs_closing = settled.has_previous_secrets
        self.say(f"release {watch.release} is in service")
        self._end_turn()
        return CHANGED

    def watch(self) -> Result:
        """After each turn of the others. In a long rollout a sentry stands in for all looks but the last."""
        post, turns_left = self.verb.ledger.post(self.node.host), self.plan.turns_left
        if turns_left and sentry.stands(post):
            return None
        if self.turn.watch:
            self._settle(self.turn.watch)
        else:
            self.node.snapshot = self.link.ask(status.look)
        if turns_left > LOOKS_A_SENTRY_COSTS and self.turn.sentries < MOST_SENTRIES:
            self.turn.sentries += 1
            self.link.place_sentry(post, given(self.node.snapshot))
        return {}

    def close(self) -> Result:
        self.verb.ledger.post(self.node.host).unlink(missing_ok=True)
        node, act = self.node, self.plan.act
        finished = act.id if act and act.intent is Intent.ROLLBACK and self.plan.is_complete else None
        if node.progress is Progress.UNREACHABLE or not (self.turn.needs_closing or (finished and node.reading)):
            return None
        node.snapshot = self.link.ask(acceptance.close, finished)
        return {}

    def after_hook(self, failure: str | None = None) -> Result:
        """A hook cannot keep a failed node from reverting, and cannot take back a revert."""
        node, hook, self.turn.hook = self.node, self.turn.hook, None
        if not (hook and failure):
            return None
        message = f"The {self.settings.name_of(hook)} failed: {Blanker(secrets.unseal(self.link.secrets))(failure)}"
        if self._is_reverting and node.failure:
            node.failure.then = message
            node.progress = Progress.ENDED if hook is Hook.PUT_BACK else node.progress
        else:
            node.fail(message)
        return {}

    @property
    def _is_reverting(self) -> bool:
        return self.node.progress is Progress.REVERTING

    @property
    def _has_turn(self) -> bool:
        return self._is_reverting or self.node.progress is Progress.MOVING

    @property
    def _target(self) -> Prepared:
        return given(self.node.way_back.target if self._is_reverting else self.node.prepared)

    @property
    def _stop_to_return_to(self) -> Stop | None:
        """If the server of a start has failed, also once it was verified and put back."""
        has_failed = self.verb.intent is Intent.RESTART and self.node.way_back.cause is Cause.SERVER
        return given(self.node.prepared).snapshot.stop if has_failed else None

    @property
    def _ends(self) -> bool:
        return not (self.verb.starts or self._is_reverting)

    @property
    def _tries(self) -> bool:
        return self.verb.tries and not self._is_reverting

    @property
    def _is_headless(self) -> bool:
        """In the release that it moves to."""
        rank = self._target.rank if self._has_turn else None
        return bool(rank and rank.number)

    @property
    def _restarts(self) -> bool:
        """The replica, whatever this host would do by itself."""
        if not self._is_reverting:
            return self.verb.starts
        return any(each.way_back.target and START in each.way_back.target.todo for each in self.members)

    def _goes_on(self) -> bool:
        replicas.share_failure(self.node, self.members)
        if self._is_reverting and self._restarts:
            replicas.refuse_without_all(self.members)
        return self._has_turn

    def _needs_taking_out(self) -> bool:
        node, target = self.node, self._target
        is_head = node.snapshot and node.snapshot.release and not node.runs_headless
        becomes_head = not (node.runs_headless if self._ends else self._is_headless)
        is_in = target.snapshot.phase in (Phase.IN_SERVICE, Phase.VERIFIED)
        stays_as_it_is = target.only_keys or (self._is_reverting and not (is_in and START in target.todo))
        return self.settings.has(Hook.TAKE_OUT) and bool(is_head or becomes_head) and not stays_as_it_is

    def _rejoin(self) -> None:
        node = self.node
        if self._is_reverting and START not in self._target.todo:
            node.way_back.target, self.turn.watch = self.link.ask(kept.stage_rejoin, Intent.REVERT), None
        elif self.replica.rejoins and not self._is_reverting:
            node.prepared = self.link.ask(kept.stage_rejoin, given(self.verb.intent))

    def _switch(self) -> Switch:
        intent, target = Intent.REVERT if self._is_reverting else given(self.verb.intent), self._target
        restarts = START in target.todo
        return Switch(str(target.release), given(self.plan.act), intent, restarts, **self.settings.switching)

    def _head_switch(self) -> Switch:
        """The old server is asked the requests of the load's file too."""
        asked, load = self._switch(), self.settings.load
        if not (self._tries and load and asked.inquiry):
            return asked
        return replace(asked, inquiry=replace(asked.inquiry, lines=loads.with_lines(load, self.link.line.find).lines))

    def _headline(self) -> str:
        release = f"release {self._target.release}"
        if self._target.only_keys:
            return "changing the keys, without a restart"
        if START not in self._target.todo:
            return f"putting {release} in service, without a restart"
        if self._is_reverting:
            return f"reverting to {release}"
        if self.verb.intent is Intent.RESTART:
            return f"{'starting' if self.node.stop else 'restarting'} {release}"
        return f"switching to {release}{', as a canary' * self.turn.is_canary}"

    def _questions(self) -> Questions:
        # A server that a revert leaves alone passed its checks before, and only has to answer.
        target, settings = self._target, self.settings
        asks = START in target.todo or not self._is_reverting
        checks = verification.choose(target.brief) if asks and target.brief else None
        questions = Questions(target.release, None, checks, settings.ready_timeout, settings.request_timeout)
        # An earlier release may be slower, and answer otherwise.
        return self.verb.trusted.added_to(replace(questions, **settings.demands)) if self._tries else questions

    def _judge(self, questions: Questions, first: Findings | None, began: float) -> None:
        target = self._target
        if questions.checks is not None:
            self._verify(self.link.wait(questions, first=first, began=began), questions)
        elif VERIFY in target.todo:
            self.turn.watch = Watch(str(target.release), target.snapshot.pid, target.snapshot.start)
        if self._is_reverting and START in target.todo:
            self.node.way_back.reached = target

    def _verify(self, findings: Findings, questions: Questions) -> None:
        settings, measured, speed = self.settings, self.node.measured, findings.speed
        if not self._is_reverting:
            measured.agreement, measured.slowdown = findings.agreement, findings.slowdown
        limits = verification.Limits(settings.ready_timeout, questions.min_tokens_per_second, questions.max_slowdown)
        passed = verification.conclude(
            findings, questions.checks or [], limits, self.verb.trusted if self._tries else None
        )
        self.say(f"verified: {', '.join(passed) or 'it answers'}")
        if self._tries and settings.load and not findings.rank:
            measured.load = self.link.endure(settings.load, replace(questions, pid=findings.pid))
            speed = speed and {**speed, **{f"load_{name}": value for name, value in measured.load.items()}}
        self.turn.watch = Watch(findings.release, findings.pid, findings.start, speed)
        measured.speed = None if self._is_reverting else findings.speed

    def _noting(self, result: str = "") -> Link:
        """How a revert has ended is noted with the report. An image is no place for a history."""
        is_image = self.verb.starts and VERIFY not in self._target.todo
        return self.link if self._is_reverting or is_image else self.verb.noting(result)

    def _settle(self, watch: Watch, link: Link | None = None) -> acceptance.Settled:
        settled = (link or self.link).ask(acceptance.settle, watch)
        self.node.snapshot = settled.snapshot
        return settled

    def _end(self) -> Result:
        self.verb.end()
        self._end_turn()
        return CHANGED

    def _end_turn(self) -> None:
        node, way_back = self.node, self.node.way_back
        if not self._is_reverting:
            node.progress = Progress.DONE
        elif way_back.before_undo and not (node.failure or way_back.reached):
            node.progress = way_back.before_undo
        else:
            node.progress, self.turn.needs_closing = Progress.ENDED, True
