"""A host's steps in its turn. A deploy, a rollback, a revert and a removal all take the same ones."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from ...module_utils._base.errors import given
from ...module_utils._operations.acceptance import Watch
from ...module_utils._operations.calls import Verb
from ...module_utils._operations.removal import Removal
from ...module_utils._operations.revert import Revert
from ...module_utils._operations.switch import Switch
from ...module_utils._operations.todo import START, VERIFY, Prepared
from ...module_utils._records.phases import Phase
from ...module_utils._records.service import Intent
from ...module_utils._store import codec
from ...module_utils._verify.examination import SIGN_OF_LIFE, Findings, Questions
from ...module_utils._verify.snapshot import Snapshot
from .._inputs.settings import Hook
from .._judge import verification
from .link import Link
from .outcome import Outcome, Progress
from .plan import Plan

SETTLE_SECONDS = 2.0  # every server is watched for this long once it is in service


class Moving:
    """Each step returns what it adds to the task's result, or None if it is not due."""

    def __init__(self, node: Outcome, plan: Plan, link: Link) -> None:
        self.node, self.plan, self.link, self.settings, self.say = node, plan, link, link.settings, link.action.say

    @property
    def is_reverting(self) -> bool:
        return self.node.progress is Progress.REVERTING

    @property
    def target(self) -> Prepared | None:
        """None unless it is this host's turn."""
        if self.is_reverting:
            return self.node.reverting_to
        return self.node.prepared if self.node.progress is Progress.MOVING else None

    @property
    def is_removal(self) -> bool:
        return self.node.intent is Intent.REMOVE and not self.is_reverting

    @property
    def is_deploy(self) -> bool:
        return self.node.intent is Intent.DEPLOY and not self.is_reverting

    def leave(self) -> dict[str, Any] | None:
        self.node.needs_closing = True
        if self.is_reverting and not self._stage_revert().todo:
            self._end_turn()
        return self._take_out()

    def switch(self) -> dict[str, Any] | None:
        target = self.target
        self.node.hook = None
        if target is None:
            return None
        if self.is_removal:
            return self._remove()
        self._switch_and_verify(target)
        self._admit()
        return {"changed": True}

    def settle(self) -> dict[str, Any] | None:
        node = self.node
        node.hook = None
        if self.target is None or node.watch is None:
            return None
        soaks = node.is_canary and node.intent is Intent.DEPLOY
        remaining = max(SETTLE_SECONDS, self.settings.soak_seconds if soaks else 0)
        while remaining > SIGN_OF_LIFE:
            self.say(f"in service, and watched for another {remaining:.0f} s")
            self._watch(replace(node.watch, seconds=SIGN_OF_LIFE, lets_go=False))
            remaining -= SIGN_OF_LIFE
        node.needs_closing = self._watch(replace(node.watch, seconds=remaining))["has_previous_secrets"]
        self.say(f"release {node.watch.release} is in service")
        self._end_turn()
        return {"changed": True}

    def watch(self) -> dict[str, Any]:
        """Between turns."""
        if self.node.watch:
            self._watch(self.node.watch)
        else:
            self._see(self.link.ask(Verb.LOOK))
        return {}

    def close(self, is_complete: bool) -> dict[str, Any] | None:
        """`is_complete` says that the act has reached every node."""
        node, act = self.node, self.plan.act
        finished = act.id if act and act.intent is Intent.ROLLBACK and is_complete else None
        if node.progress is Progress.UNREACHABLE or not (node.needs_closing or (finished and node.reading)):
            return None
        self._see(self.link.ask(Verb.CLOSE, finished=finished))
        return {}

    def hook_failed(self, message: str) -> None:
        """A hook cannot keep a failed node from reverting, and cannot take back a revert."""
        node, is_after = self.node, self.node.hook is Hook.PUT_BACK
        message = f"The {self.settings.name_of(given(node.hook))} failed: {message}"
        node.hook = None
        if not (self.is_reverting and node.failure):
            node.fail(message)
            return
        node.second_failure = message
        if is_after:
            node.progress = Progress.ENDED

    def _take_out(self) -> dict[str, Any] | None:
        target = self.target
        if target is None or not self.settings.has(Hook.TAKE_OUT) or (self.is_removal and self.node.runs_headless):
            return None
        is_in = target.snapshot.phase in (Phase.IN_SERVICE, Phase.VERIFIED)
        if self.is_reverting and not (is_in and START in target.todo):
            return None
        self.link.ask(Verb.LEAVE, switch=None if self.is_removal else self._switch(target))
        self.node.hook = Hook.TAKE_OUT
        return {"changed": True}

    def _questions(self, target: Prepared) -> Questions:
        # A server that a revert leaves alone passed its checks before, and only has to answer.
        asks = START in target.todo or not self.is_reverting
        checks = verification.choose(target.brief) if asks and target.brief else None
        questions = Questions(target.release, None, checks, self.settings.ready_timeout, self.settings.request_timeout)
        # An earlier release may be slower, and answer otherwise.
        return replace(questions, **self.settings.demands) if self.is_deploy else questions

    def _switch_and_verify(self, target: Prepared) -> None:
        self.say(self._headline(target))
        questions, began = self._questions(target), time.monotonic()
        asked = None if questions.checks is None else questions
        answer = self.link.ask(Verb.SWITCH, switch=self._switch(target), questions=asked)
        self.node.seconds = self.node.seconds or answer.get("seconds", {})
        self._judge(target, questions, answer, began)

    def _judge(self, target: Prepared, questions: Questions, answer: dict[str, Any], began: float) -> None:
        if questions.checks is not None:
            self._verify(self.link.wait(answer, questions, began), questions)
        elif VERIFY in target.todo:
            self.node.watch = Watch(str(target.release), target.snapshot.pid, target.snapshot.start)
        if self.is_reverting and START in target.todo:
            self.node.reverted_to = target

    def _admit(self) -> None:
        if self.node.watch is None:
            self._end_turn()
        elif self.settings.has(Hook.PUT_BACK):
            self.link.ask(Verb.ACCEPT, watch=self.node.watch)
            self.node.hook = Hook.PUT_BACK

    def _stage_revert(self) -> Prepared:
        node = self.node
        prepared, act = given(node.prepared), given(self.plan.act)
        had_it = prepared.latest is not None and prepared.latest.id == act.id and not prepared.is_unfinished
        asked = Revert(prepared.release, act.id, node.cause, had_it)
        node.reverting_to = target = codec.decode(Prepared, self.link.ask(Verb.STAGE_REVERT, revert=asked))
        node.snapshot = target.snapshot
        if target.todo:
            node.watch = None
        return target

    def _switch(self, target: Prepared) -> Switch:
        return Switch(
            str(target.release),
            given(self.plan.act),
            Intent.REVERT if self.is_reverting else self.node.intent,
            restarts=START in target.todo,
            **self.settings.switching,
        )

    def _headline(self, target: Prepared) -> str:
        if START not in target.todo:
            return f"putting release {target.release} in service, without a restart"
        if self.is_reverting:
            return f"reverting to release {target.release}"
        return f"switching to release {target.release}{', as a canary' * self.node.is_canary}"

    def _remove(self) -> dict[str, Any]:
        self.link.ask(Verb.REMOVE, removal=Removal([], self.settings.overwrite_edits, self.settings.drain_timeout))
        self.node.progress, self.node.snapshot, self.node.needs_closing = Progress.DONE, None, False
        return {"changed": True}

    def _verify(self, findings: Findings, questions: Questions) -> None:
        settings = self.settings
        if not self.is_reverting:
            self.node.agreement, self.node.slowdown = findings.agreement, findings.slowdown
        limits = verification.Limits(settings.ready_timeout, questions.min_tokens_per_second, questions.max_slowdown)
        passed = verification.conclude(findings, questions.checks or [], limits)
        self.say(f"verified: {', '.join(passed) or 'it answers'}")
        measured = findings.speed
        if self.is_deploy and settings.load and not findings.rank:
            self.node.load = self.link.endure(settings.load, replace(questions, pid=findings.pid))
            measured = measured and {**measured, **{f"load_{name}": value for name, value in self.node.load.items()}}
        self.node.watch = Watch(findings.release, findings.pid, findings.start, measured)
        self.node.speed = None if self.is_reverting else findings.speed

    def _watch(self, watch: Watch) -> dict[str, Any]:
        return self._see(self.link.ask(Verb.SETTLE, watch=watch))

    def _see(self, answer: dict[str, Any]) -> dict[str, Any]:
        self.node.snapshot = codec.decode(Snapshot, answer["snapshot"])
        return answer

    def _end_turn(self) -> None:
        node = self.node
        if not self.is_reverting:
            node.progress = Progress.DONE
        elif node.before_undo and not (node.failure or node.reverted_to):
            node.progress = node.before_undo
        else:
            node.progress = Progress.ENDED
        node.needs_closing = node.needs_closing or node.progress is Progress.ENDED
