"""A host's steps in a comparison. Each variant is a deploy that is never accepted, and the end is a revert."""

from __future__ import annotations

import os
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Mapping

from ...module_utils._base.errors import FleetError, given
from ...module_utils._operations import acceptance, borrowing, calls, switch, todo
from ...module_utils._records.calls import Guard, Switch
from ...module_utils._records.request import Request
from ...module_utils._records.service import Act, Intent
from ...module_utils._verify.agreement import Wanted
from ...module_utils._verify.examination import Questions
from ...module_utils._verify.load import USUAL_AT_ONCE, Load
from .._inputs import loads
from .._inputs.settings import Hook, Probing, Settings
from .._judge import verification
from .._rollout import wording
from .._rollout.outcome import Comparison, Failure, Progress, Variant, Verdict
from .._rollout.plan import Plan
from .._rollout.verbs import Result, Verb
from . import page, results, variants

PROMPT_TOKENS = 512


class Compare(Verb):
    reads = Settings

    @property
    def _load(self) -> Load:
        """Nothing in it follows the server, or a variant's flags would change its requests."""
        asked = self.settings.load or Load()
        at_once = asked.concurrency or (1 if self.settings.agreement is Probing.SERIAL else USUAL_AT_ONCE)
        if asked.file:
            return replace(asked, concurrency=at_once)
        tokens, count = asked.prompt_tokens or PROMPT_TOKENS, asked.requests or 4 * at_once
        return replace(asked, concurrency=at_once, prompt_tokens=tokens, requests=count)

    def begin(self) -> Result:
        """Whatever can be refused is refused here, while the node still serves."""
        node, releases, check_mode = self.node, self._releases, self.link.check_mode
        hosts = len(self.link.line.task_vars["ansible_play_hosts_all"])
        if given(releases[variants.BASE].server).rank:
            raise FleetError(
                "A comparison needs a server of one node, and this is a rank of a replica. Choose another."
            )
        if hosts != 1:
            raise FleetError(f"A comparison takes one node out of service, and this run has {hosts}. Add -l NODE.")
        load = loads.with_lines(self._load, self.link.line.find)
        if not check_mode:
            self._folder()
            self.link.ask(borrowing.hold, None)
            node.turn.needs_closing = True
        tried = []
        for name, release in releases.items():
            try:
                node.prepared = prepared = self._ready(release, check_mode)
            except FleetError as error:
                raise FleetError(f"Variant {name}: {error}", **error.details) from error
            self.say(f"{name}: {wording.differences(prepared) or 'the release in service'}")
            tried.append(Variant(name, str(prepared.release), prepared.differences))
            node.snapshot = prepared.snapshot
        brief = given(node.prepared).brief
        loads.refuse_unfit(load, brief.server["args"] if brief else {})
        if check_mode:
            node.verdict = Verdict("would change", f"would compare {', '.join(releases)}")
            return {"changed": True}
        self._rehearse_load(load, given(node.prepared))
        node.comparison = Comparison(str(given(node.prepared).previous), tried)
        return {"changed": True}

    def borrow(self) -> Result:
        node = self.node
        if node.comparison is None:
            return None
        self.ledger.save(Plan(Act(Intent.DEPLOY, uuid.uuid4().hex, given(node.prepared).clock, "compare")))
        self.noting().ask(switch.leave, None)
        node.progress, node.turn.hook = Progress.MOVING, Hook.TAKE_OUT if self.settings.has(Hook.TAKE_OUT) else None
        return {"changed": True, "is_borrowed": True}

    def take_rounds(self) -> Result:
        node = self.node
        if node.comparison is None or node.progress is Progress.UNREACHABLE:
            return None
        try:
            if not node.failure:
                self._rounds(node.comparison, self._releases)
        except FleetError as error:
            node.fail(str(error))
        node.progress = Progress.REVERTING
        return {"changed": True}

    def write_comparison(self) -> Result:
        node, comparison = self.node, self.node.comparison
        if comparison is None:
            return None
        if node.progress is Progress.FAILING:  # on the way back
            node.failure = Failure("The comparison is over.", given(node.failure).message)
            node.progress = Progress.BROKEN
        if not all(each.failure or len(each.rounds) == self.settings.compare_rounds for each in comparison.variants):
            return None
        if not node.failure and all(each.failure for each in comparison.variants):
            node.way_back.reached = None
            failures = [f"{each.name}: {each.failure}" for each in reversed(comparison.variants)]
            node.failure = Failure("Nothing was measured:\n- " + "\n- ".join(failures))
            return {"changed": True}
        found = results.data(comparison, node.host)
        written = page.write(found, self._folder())
        if not node.failure:
            node.way_back.reached = None
            charts = "" if page.can_draw() else f" {page.NO_CHARTS}"
            summary = f"{wording.serving(given(node.snapshot))} Wrote {' and '.join(written)}.{charts}"
            node.verdict = Verdict("compared", summary, details=results.table(found), data={"comparison": found})
        return {"changed": True}

    @property
    def _releases(self) -> dict[str, Request]:
        return variants.releases(self.link.variables["vllm_variants"], self._request)

    def _rehearse_load(self, load: Load, inventory: todo.Prepared) -> None:
        """On the server in service. If the inventory has other flags or another model, that may refuse more."""
        is_alike = not any(each.startswith(("flag ", "model ")) for each in inventory.differences)
        if inventory.snapshot.is_available and is_alike:
            questions = Questions(None, None, None, self.settings.ready_timeout, self.settings.request_timeout)
            self.link.ask(acceptance.recheck, replace(questions, planned_load=load))

    def _folder(self) -> Path:
        folder = Path(self.settings.compare_dir).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FleetError(f"Cannot make {folder}: {error.strerror}. Correct vllm_compare_dir.") from error
        if not os.access(folder, os.W_OK):
            raise FleetError(f"Cannot write to {folder}. Correct vllm_compare_dir.")
        return folder

    def _ready(self, release: Request, check_mode: bool = False) -> todo.Prepared:
        prepared = self.link.stage(release).prepared
        if prepared.todo and not check_mode:
            if prepared.unbuilt:
                self.link.build(release=prepared.release, kernels=[kernel.key for kernel in prepared.unbuilt])
            if todo.REHEARSE in prepared.todo:
                self.link.ask(calls.rehearse, str(prepared.release), True, self.settings.rehearsal_timeout)
        return prepared

    def _rounds(self, comparison: Comparison, releases: Mapping[str, Request]) -> None:
        guard = Guard(given(self.plan.act), self.settings.compare_silence, self.settings.has(Hook.PUT_BACK))
        self.link.ask(borrowing.hold, guard)
        playbook = os.getppid()
        for number in range(1, self.settings.compare_rounds + 1):
            for variant in (each for each in comparison.variants if not each.failure):
                if os.getppid() != playbook:  # a worker outlives kill -9, and would keep the node for every round
                    raise FleetError("ansible-playbook has ended. The node returns to its release by itself.")
                self.say(f"round {number} of {self.settings.compare_rounds}: {variant.name}")
                try:
                    self._measure(variant, self._ready(releases[variant.name]))
                except FleetError as error:
                    if not error.details.get("unwell"):  # which says nothing of the variant
                        raise
                    variant.failure = str(error)
                    self.say(f"{variant.name} failed: {wording.headline(variant.failure)}", color="red")

    def _measure(self, variant: Variant, prepared: todo.Prepared) -> None:
        """On a server that has just started, so that no round finds another's prompts in the cache."""
        settings, is_first = self.settings, not variant.rounds
        probes = settings.agreement.value and is_first
        wanted = Wanted(expect_change=True, limit=settings.agreement_limit) if probes else None
        checks = verification.choose(given(prepared.brief))
        questions = Questions(prepared.release, None, checks, settings.ready_timeout, settings.request_timeout, wanted)
        questions = replace(questions, max_slowdown=100, is_serial=settings.agreement is Probing.SERIAL)
        asked = Switch(str(prepared.release), given(self.plan.act), Intent.DEPLOY, **settings.switching)
        began = time.monotonic()
        findings = self.link.wait(questions, first=self.link.ask(switch.switch, asked, questions).findings, began=began)
        verification.conclude(findings, checks, verification.Limits(settings.ready_timeout))
        variant.agreement = variant.agreement or findings.agreement
        variant.rounds.append(self.link.endure(self._load, replace(questions, pid=findings.pid)))
