"""A host's steps that leave its server alone: reading, staging, building and rehearsing."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from ...module_utils._base.errors import FleetError, given
from ...module_utils._operations import todo
from ...module_utils._operations.calls import Address, Interpreter, Rehearse, Verb
from ...module_utils._operations.removal import Removal
from ...module_utils._operations.rollback import Rollback
from ...module_utils._operations.status import Reading
from ...module_utils._records.service import Intent
from ...module_utils._slot import secrets
from ...module_utils._store import codec
from ...module_utils._verify.examination import Findings, Questions
from .._inputs import libraries, loads
from .._judge import verification
from . import deploys, wording
from .ledger import Ledger
from .link import Link
from .outcome import Note, Outcome, Progress
from .plan import Plan


class Preparing:
    """Each step returns what it adds to the task's result, or None if it is not due."""

    def __init__(self, node: Outcome, plan: Plan, link: Link, expected: Address | None) -> None:
        self.node, self.plan, self.link, self.settings = node, plan, link, link.settings
        hidden = secrets.among(self.settings.env)
        env = {name: value for name, value in self.settings.env.items() if name not in hidden}
        # For a first call, which has to tell a new node from a mistyped state folder.
        self.first = {"interpreter": Interpreter(self.settings.python, env), "expected": expected}

    def status(self) -> dict[str, Any]:
        answer = self.link.ask(Verb.STATUS, **self.first)
        status = self._take_reading(answer).status
        self.node.facts, self.node.left_out = answer["node"], status.left_out
        self.node.note = Note("ok", f"release {status.release}" if status.release else "never deployed")
        problem = wording.status_problem(status, self.settings.fail_on_drift)
        if problem:
            self.node.fail(problem)
        return {}

    def logs(self) -> dict[str, Any]:
        answer = self.link.ask(Verb.LOG, lines=self.settings.log_lines, **self.first)
        self.node.log = answer["log"]
        self.node.note = Note("ok", f"{len(answer['log'].splitlines())} lines", answer["release"])
        return {}

    def stage(self, release: dict[str, Any], check_mode: bool) -> dict[str, Any]:
        self.node.intent = Intent.DEPLOY
        if self.settings.load:  # a file that cannot be sent is refused before anything stops
            loads.with_lines(self.settings.load, self.link.action.find)
        result = self._stage(release)
        brief = given(self.node.prepared).brief
        if self.settings.load and brief:
            loads.refuse_unfit(self.settings.load, brief.server["args"])
        if given(self.node.prepared).rank:
            return {**result, "is_rank": True}
        self._conclude_staging(check_mode)
        return result

    def stage_rank(self, release: dict[str, Any], check_mode: bool, ledger: Ledger) -> dict[str, Any] | None:
        """A rank's release names every rank's part, and those are known only now."""
        rank, parts = given(given(self.node.prepared).rank), []
        for other in map(ledger.outcome, rank.hosts):
            theirs = other.prepared.rank if other and other.prepared else None
            if theirs is None:  # the plan says why
                return None
            parts.append(theirs.parts[theirs.number])
        changed = parts != rank.parts
        if changed:
            self._stage({**release, "replica": {**release["replica"], "parts": parts}})
        self._conclude_staging(check_mode)
        return {"changed": changed}

    def _stage(self, release: dict[str, Any]) -> dict[str, Any]:
        result = self.link.stage({**release, "packs": release["packs"] or []})
        if release["packs"] is None and (lost := [each for each in result["differences"] if each.startswith("pack ")]):
            raise FleetError(
                f"vllm_packs is not set, and the node's release has packs ({', '.join(lost)}), so nothing was stopped. "
                "List them, or write `vllm_packs: []` for the vendor's files."
            )
        shown: dict[str, Any] = {name: result.pop(name) for name in ("diff", "node") if name in result}
        self.node.left_out = result["left_out"]
        return {**self._take_staged(result, bool(result["todo"])), **shown}

    def _conclude_staging(self, check_mode: bool) -> None:
        prepared = given(self.node.prepared)
        self._announce()
        if prepared.only_checks:
            self.node.progress = Progress.IDLE
            if not (check_mode or self.settings.rehearse_only):
                self._recheck(prepared)

    def _recheck(self, prepared: todo.Prepared) -> None:
        """The server stays in service, whatever its new checks find."""
        checks, limit = verification.choose(given(prepared.brief)), self.settings.request_timeout
        questions = Questions(prepared.release, prepared.snapshot.pid, checks, limit, limit)

        def ask(pid: int | None, timeout: float) -> Findings:
            return codec.decode(Findings, self.link.ask(Verb.RECHECK, questions=questions)["findings"])

        self.node.prepared = replace(prepared, todo=[])
        try:
            findings = verification.wait(ask(None, limit), ask, self.link.action.say, time.monotonic(), limit)
            verification.conclude(findings, checks, verification.Limits(limit))
        except FleetError as error:
            self.node.fail(str(error))
        self.link.ask(Verb.RECHECKED, questions=questions, has_passed=not self.node.failure)

    def read_history(self) -> dict[str, Any]:
        self.node.intent = Intent.ROLLBACK
        libraries.require("jmespath")  # verify needs it, and by then the old server has stopped
        self._take_reading(self.link.ask(Verb.HISTORY, **self.first))
        return {}

    def stage_rollback(self, allow_unauthenticated: bool) -> dict[str, Any] | None:
        act, reading = self.plan.act, self.node.reading
        as_of = deploys.as_of(act, reading) if act and reading and not self.node.failure else None
        if act is None or reading is None or as_of is None:
            return None
        chosen = self.settings
        asked = Rollback(act, as_of, chosen.overwrite_edits, chosen.force_restart, reading.commit, chosen.rehearse_only)
        result = self.link.ask(
            Verb.STAGE_ROLLBACK, rollback=replace(asked, allow_unauthenticated=allow_unauthenticated)
        )
        taken = self._take_staged(result, bool(result["todo"]))
        self._announce()
        return taken

    def stage_removal(self) -> dict[str, Any]:
        self.node.intent = Intent.REMOVE
        asked = Removal([], self.settings.overwrite_edits, self.settings.drain_timeout)
        result = self.link.ask(Verb.STAGE_REMOVAL, removal=asked, **self.first)
        return self._take_staged(result, result["changed"])

    def offer_kernels(self) -> dict[str, Any] | None:
        keys, prepared = self.plan.donors.get(self.node.host), self.node.prepared
        if not (keys and prepared) or self.plan.halted:
            return None
        return self.link.build(release=prepared.release, kernels=keys, share=keys)

    def build(self) -> dict[str, Any] | None:
        prepared = self._due_for(todo.BUILD)
        if prepared is None:
            return None
        self.link.action.say(f"building or receiving {', '.join(kernel.name for kernel in prepared.unbuilt)}")
        keys, attempts = [kernel.key for kernel in prepared.unbuilt], self.plan.budget + 1
        return self.link.build(release=prepared.release, kernels=keys, share=self.plan.shared, attempts=attempts)

    def rehearse(self) -> dict[str, Any] | None:
        prepared = self._due_for(todo.REHEARSE)
        if prepared is None:
            return None
        asked = Rehearse(str(prepared.release), self.node.host in self.plan.testers, self.settings.rehearsal_timeout)
        self.link.action.say("rehearsing")
        result = self.link.ask(Verb.REHEARSE, rehearse=asked)
        self.node.left_out, self.node.untested = result["left_out"], result["untested"]
        return {"changed": True}

    def _due_for(self, step: str) -> todo.Prepared | None:
        prepared, is_waiting = self.node.prepared, self.node.progress is Progress.WAITING and not self.plan.halted
        return prepared if prepared and is_waiting and step in prepared.todo else None

    def _take_reading(self, answer: dict[str, Any]) -> Reading:
        self.node.reading = reading = codec.decode(Reading, answer)
        self.node.snapshot = reading.snapshot
        return reading

    def _take_staged(self, result: dict[str, Any], has_work: bool) -> dict[str, Any]:
        node = self.node
        node.prepared = codec.decode(todo.Prepared, result)
        node.snapshot = node.prepared.snapshot
        node.progress = Progress.WAITING if has_work else Progress.IDLE
        return {"changed": result["changed"]}

    def _announce(self) -> None:
        prepared = given(self.node.prepared)
        if prepared.todo:
            self.link.action.say(f"release {prepared.release}: {wording.differences(prepared)}")
