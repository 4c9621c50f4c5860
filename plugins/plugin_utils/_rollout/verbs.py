"""What each playbook asks of a host before its turn, how it plans the fleet's turns, and what it says afterwards.

A public method of a verb is a step of the role. It returns what it adds to the task's result, or None if it is not due.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Dict, Optional, Sequence

from ansible.errors import AnsibleError

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError, given, refuse
from ...module_utils._operations import acceptance, calls, kept, removal, status, stopping, todo
from ...module_utils._operations.todo import Prepared
from ...module_utils._records import calls as records
from ...module_utils._records.calls import Event
from ...module_utils._records.request import Request
from ...module_utils._records.service import Intent
from ...module_utils._verify.examination import Questions
from .._inputs import libraries, loads, requests
from .._inputs.settings import Looking, Settings, Starting, Stopping
from .._judge import references, verification
from . import deploys, runs, wording
from .ledger import Ledger
from .link import Link
from .outcome import Outcome, Progress, Verdict
from .plan import Plan

PEERS_TO_COMPARE = 3
LONGEST = 500  # of a text in a node's history
Result = Optional[Dict[str, Any]]


class Verb:
    reads: ClassVar[type[Looking]] = Starting  # other variables may be undefined for its playbook
    has_secrets: ClassVar[bool] = True  # without them it runs without the vault
    intent: ClassVar[Intent | None] = None  # None takes no turn of the plan
    done: ClassVar[str] = ""  # the result of a host that has had its turn
    starts: ClassVar[bool] = True  # otherwise its turn is `end`, in place of a switch
    tries: ClassVar[bool] = False  # its server has more to prove than its checks
    passes_over: ClassVar[bool] = False  # a node that is stopped

    def __init__(self, node: Outcome, link: Link, ledger: Ledger) -> None:
        self.node, self.link, self.ledger, self.plan = node, link, ledger, ledger.plan()
        self.settings, self.say = link.settings, link.say

    def begin(self) -> Result:
        """A host's first step."""
        raise NotImplementedError

    @property
    def may_be_off(self) -> bool:
        return self.passes_over

    def noting(self, result: str = "") -> Link:
        """For a call that notes in the node's history that this has begun, or with `result` how it has ended."""
        self.node.noted = result
        return self.link.noting(self.event(result))

    def event(self, result: str) -> Event:
        node, act, run = self.node, self.plan.act, self.link.run
        return Event(
            id=digests.of_value([run.id, node.play])[:12],
            verb=node.verb,
            who=run.name,
            result=result,
            act=act.id if act else "",
            label=(act.label if act else self.settings.label if self.intent is Intent.DEPLOY else "") or "",
            reason=self._reason,
            commit=runs.inventory_commit(self.link.line.task_vars),
            release=node.prepared.release if node.prepared else None,
            changes=wording.differences(node.prepared)[:LONGEST] if node.prepared and self.starts else "",
            failure=wording.headline(node.failure.message, None) if node.failure else "",
        )

    def end(self) -> None:
        """Drain the server, and end it."""
        raise NotImplementedError

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        """With the act, from the nodes that have not failed."""
        return so_far

    @staticmethod
    def peers_wanted(nodes: Sequence[Outcome], settings: Settings) -> float:
        """How many servers that serve have to be found outside of --limit. A percentage needs all counted."""
        share, is_due = settings.min_available, any(node.progress is Progress.WAITING for node in nodes)
        return 0 if not is_due else math.inf if share.endswith("%") else int(share)

    @classmethod
    def verdict(cls, node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
        """Of a host that had something to do, and has not failed."""
        release, what = f"release {prepared.release}", wording.differences(prepared)
        changed = f"{release} ({what})" if what else release
        if node.progress is Progress.DONE and todo.VERIFY not in prepared.todo:
            tests = "".join(f", the self-test of {name}" for name in node.kernels.untested)
            return Verdict("baked", f"{release}. Left out: the checks of the GPUs and the model, verify{tests}")
        if node.progress is Progress.DONE:
            return Verdict(cls.done, f"{changed}{wording.measured(node.measured)}")
        if prepared.only_checks:
            return Verdict("unchanged", f"{release} would be verified again without a restart ({what})")
        if not plan.prepares:
            builds = "".join(f", would build {kernel.name}" for kernel in prepared.unbuilt)
            return Verdict("would change", f"{changed}, {len(prepared.changes)} files{builds}")
        if plan.halted:
            return Verdict("held", f"{release} was not started: {plan.halted}{wording.unless_well(node.snapshot)}")
        return Verdict("rehearsed", f"{changed} was not started")

    def look_at_peer(self) -> Result:
        """In a task that is delegated to it. One that cannot be asked does not serve."""
        variables, plan = self.link.line.task_vars, self.plan
        host = variables["vllm_server_peer"]
        staged = (each and each.prepared for each in map(self.ledger.outcome, variables["ansible_play_batch"]))
        ours = [each for each in staged if each and each.todo]
        serving = [each for each in plan.peers.values() if each.snapshot.is_available]
        if all(sum(deploys.is_alike(each, peer) for peer in serving) >= plan.peers_wanted for each in ours):
            return None
        try:
            peer = self.link.to(host).ask(status.standing)
            if any(deploys.is_alike(each, peer) for each in ours):
                plan.peers[host] = peer
        except (FleetError, AnsibleError) as error:
            self.say(f"{host} counts as not serving: {wording.headline(str(error))}")
            plan.silent_peers += 1
        self.ledger.save(plan)
        return {}

    def tell_peer(self) -> Result:
        """Of the stops, in a task that is delegated to it. One that is not told learns of them in a later run."""
        host = self.link.line.task_vars["vllm_server_peer"]
        try:
            self.link.to(host).ask(stopping.hear, self.plan.news)
        except (FleetError, AnsibleError) as error:
            self.say(f"{host} was not told which servers are stopped: {wording.headline(str(error))}")
        return {}

    def offer_kernels(self) -> Result:
        keys, prepared = self.plan.donors.get(self.node.host), self.node.prepared
        if not (keys and prepared) or self.plan.halted:
            return None
        return self.link.build(release=prepared.release, kernels=keys, share=keys)

    def offer_answers(self) -> Result:
        """Of a server that has nothing to do, for the new ones of its configuration."""
        if self.node.host not in self.plan.examples or self.plan.halted:
            return None
        if known := self.link.ask(acceptance.known_answers):
            references.Peers(self.node.host).add(known)
        return {}

    def ask_peer_for_answers(self) -> Result:
        """The same, of a server that --limit leaves out, in a task that is delegated to it."""
        host, wanted = self.link.line.task_vars["vllm_server_peer"], self.plan.examples_wanted
        if self.plan.halted or not any(wanted.values()):
            return None
        try:
            known = self.link.to(host).ask(acceptance.known_answers)
        except (FleetError, AnsibleError) as error:
            self.say(f"{host} cannot be compared with: {wording.headline(str(error))}")
            return {}
        if known:
            references.Peers(host).add(known)
            if wanted.get(known.configuration):
                wanted[known.configuration] -= 1
                self.ledger.save(self.plan)
        return {}

    @cached_property
    def trusted(self) -> verification.Trusted:
        settings = self.settings
        file = references.chosen(settings.reference, bool(settings.agreement.value), self.link.line.find)
        return verification.Trusted(file, references.Peers(self.node.host), settings.agreement_limit)

    def build(self) -> Result:
        prepared = self._due_for(todo.BUILD)
        if prepared is None:
            return None
        self.say(f"building or receiving {', '.join(kernel.name for kernel in prepared.unbuilt)}")
        keys, attempts = [kernel.key for kernel in prepared.unbuilt], self.plan.budget + 1
        return self.link.build(release=prepared.release, kernels=keys, share=self.plan.shared, attempts=attempts)

    def rehearse(self) -> Result:
        prepared = self._due_for(todo.REHEARSE)
        if prepared is None:
            return None
        self.say("rehearsing: importing the new files and checking the flags, while any old server runs")
        is_tester, timeout = self.node.host in self.plan.testers, self.settings.rehearsal_timeout
        self.node.kernels = self.link.ask(calls.rehearse, str(prepared.release), is_tester, timeout)
        return {"changed": True}

    def _due_for(self, step: str) -> Prepared | None:
        prepared, is_waiting = self.node.prepared, self.node.progress is Progress.WAITING and not self.plan.halted
        return prepared if prepared and is_waiting and step in prepared.todo else None

    def _take(self, prepared: Prepared) -> dict[str, Any]:
        self.node.prepared, self.node.snapshot = prepared, prepared.snapshot
        self.node.progress = Progress.WAITING if prepared.todo else Progress.IDLE
        return {"changed": bool(prepared.todo)}

    def _refuse_unfit_trials(self) -> None:
        """The inventory's load and reference, before anything stops."""
        prepared, load = given(self.node.prepared), self.settings.load
        if load:
            loads.with_lines(load, self.link.line.find)
            loads.refuse_unfit(load, prepared.brief.server["args"] if prepared.brief else {})
        file = self.trusted.file if self.settings.reference else None
        if file and todo.START in prepared.todo and not self.link.check_mode:
            unlike = self.link.ask(acceptance.unlike_reference, str(prepared.release), file.expected)
            refuse("vllm_reference is not for this model, so nothing was stopped. Record one that is:", unlike)

    def _announce(self) -> None:
        prepared = given(self.node.prepared)
        if prepared.todo:
            self.say(f"release {prepared.release}: {wording.differences(prepared)}")

    @property
    def _reason(self) -> str:
        return " ".join((self.link.variables["vllm_reason"] or "").split())[:LONGEST]

    @property
    def _allowed(self) -> records.Allowed:
        chosen = self.settings
        return records.Allowed(chosen.overwrite_edits, chosen.force_restart, chosen.allow_unauthenticated)

    @property
    def _request(self) -> Request:
        """The inventory's release."""
        variables = self.link.variables
        request, copy = requests.read(variables), variables.task_vars.get("vllm_server_model", {})
        return requests.serving_copy(request, copy["path"], copy["name"]) if variables["vllm_model_source"] else request


class Deploy(Verb):
    intent, done, tries = Intent.DEPLOY, "deployed", True

    @property
    def may_be_off(self) -> bool:
        return not self.link.variables["vllm_start_stopped"]

    def before_model(self) -> Result:
        """A first step where the model has a source. A node that is passed over gets none."""
        found = self.link.ask(status.standing)
        self.node.snapshot, self.node.awaits_model = found.snapshot, not (found.snapshot.stop and self.may_be_off)
        if not self.node.awaits_model:
            self._take(found)
        return {"awaits_model": self.node.awaits_model}

    def begin(self) -> Result:
        result = self._stage(self._request)
        if given(self.node.prepared).rank:
            return {**result, "is_rank": True}
        self._conclude()
        return result

    def stage_rank(self) -> Result:
        """A rank's release names every rank's part, and those are known only now."""
        rank, parts = given(given(self.node.prepared).rank), []
        for other in map(self.ledger.outcome, rank.hosts):
            theirs = other.prepared.rank if other and other.prepared else None
            if theirs is None:  # the plan says why
                return None
            parts.append(theirs.parts[theirs.number])
        if parts != rank.parts:
            self._stage(requests.with_parts(self._request, parts))
        self._conclude()
        return {"changed": parts != rank.parts}

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        taking = {node.host: node.prepared for node in nodes if node.prepared and not node.is_passed_over}
        return Plan(deploys.deploy(taking, settings.label) if taking else None, undoes=settings.on_failure == "undo")

    def _stage(self, request: Request) -> dict[str, Any]:
        answer = self.link.stage(request)
        prepared = answer.prepared
        if prepared.snapshot.stop and not request.start_stopped:
            return self._take(Prepared(prepared.previous, prepared.previous, [], [], [], prepared.snapshot))
        self.node.kernels = records.Rehearsed(prepared.left_out, [])
        self._take(prepared)
        return answer.task_result()

    def _conclude(self) -> None:
        prepared = given(self.node.prepared)
        self._announce()
        self._refuse_unfit_trials()
        if prepared.only_checks:
            self.node.progress = Progress.IDLE
            if not (self.link.check_mode or self.settings.rehearse_only):
                self._recheck(prepared)

    def _recheck(self, prepared: Prepared) -> None:
        """The server stays in service, whatever its new checks find."""
        checks, limit = verification.choose(given(prepared.brief)), self.settings.request_timeout
        questions = Questions(prepared.release, prepared.snapshot.pid, checks, limit, limit)
        self.node.prepared = replace(prepared, todo=[])
        try:
            verification.conclude(self.link.wait(questions, acceptance.recheck), checks, verification.Limits(limit))
        except FleetError as error:
            self.node.fail(str(error))
        self.link.ask(acceptance.rechecked, str(prepared.release), not self.node.failure)


class Rollback(Verb):
    intent, done, passes_over = Intent.ROLLBACK, "restored", True

    def begin(self) -> Result:
        libraries.require("jmespath")  # verify needs it, and by then the old server has stopped
        self.node.reading = self.link.ask(status.read_deploys, self.link.expected)
        self.node.snapshot = self.node.reading.snapshot
        return {}

    def stage_earlier(self) -> Result:
        """Once the fleet has chosen the deploy to return to."""
        act, reading, chosen = self.plan.act, self.node.reading, self.settings
        as_of = deploys.as_of(act, reading) if act and reading and not (self.node.failure or self.node.stop) else None
        if act is None or reading is None or as_of is None:
            return None
        asked = records.Rollback(act, as_of, reading.commit, chosen.rehearse_only, self._allowed)
        result = self._take(self.link.ask(kept.stage_rollback, asked))
        self._announce()
        return result


class Restart(Verb):
    intent, done, tries, passes_over = Intent.RESTART, "restarted", True, True
    is_start: ClassVar[bool] = False

    def begin(self) -> Result:
        libraries.require("jmespath")
        result = self._take(self.link.ask(kept.stage_restart, self.link.expected, self.is_start, self._allowed))
        self._refuse_unfit_trials()
        return result

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        return replace(so_far, act=deploys.unordered(Intent.RESTART), counts_by_model=True)

    @classmethod
    def verdict(cls, node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
        reasons = [each for each in prepared.reasons if each != cls.done]
        return super().verdict(node, replace(prepared, reasons=reasons), plan)


class Start(Restart):
    done, is_start, passes_over = "started", True, False

    @staticmethod
    def peers_wanted(nodes: Sequence[Outcome], settings: Settings) -> float:
        return PEERS_TO_COMPARE * any(node.progress is Progress.WAITING for node in nodes)

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        others = {**so_far.peers, **{node.host: node.prepared for node in nodes if node.prepared}}
        for node in nodes:
            ahead = deploys.moved_on(node.prepared, others) if node.prepared and node.prepared.todo else None
            if ahead:
                node.notes.append(f"The fleet has moved on: {ahead}. A deploy brings this node in line")
        return Restart.make_plan(nodes, settings, so_far)


class Stop(Verb):
    reads, has_secrets, intent, done, starts = Stopping, False, Intent.STOP, "stopped", False
    passes_over = True

    def begin(self) -> Result:
        least = self.link.variables["vllm_min_available"]
        self.node.settings = replace(self.settings, batch_size="100%", failure_budget="100%", min_available=least)
        return self._take(self.link.ask(stopping.stage_stop, self.link.expected))

    def end(self) -> None:
        self.say("draining and stopping")
        self.node.snapshot = self.noting(self.done).ask(stopping.stop, self._reason, self.settings.drain_timeout)

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        act = deploys.unordered(Intent.STOP)
        return replace(so_far, act=act, has_canaries=False, is_for_good=True, counts_by_model=True)

    @classmethod
    def verdict(cls, node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
        if node.progress is Progress.DONE:
            return Verdict(cls.done, f"release {prepared.release} stays down until the start playbook runs")
        if plan.halted:
            return Verdict("held", f"release {prepared.release} was not stopped: {plan.halted}")
        return Verdict("would change", f"release {prepared.release} would be stopped")


class Remove(Verb):
    reads, has_secrets, intent, starts = Stopping, False, Intent.REMOVE, False

    def begin(self) -> Result:
        # All at once, and one node's refusal is no reason to keep the others.
        self.node.settings = replace(self.settings, batch_size="100%", failure_budget="100%")
        return self._take(self.link.ask(removal.stage_removal, self.link.expected, self.settings.overwrite_edits))

    def end(self) -> None:
        self.link.ask(removal.remove, self.settings.overwrite_edits, self.settings.drain_timeout)
        self.node.snapshot, self.node.turn.needs_closing = None, False

    @staticmethod
    def make_plan(nodes: Sequence[Outcome], settings: Settings, so_far: Plan) -> Plan:
        return Plan(deploys.unordered(Intent.REMOVE), has_canaries=False)

    @classmethod
    def verdict(cls, node: Outcome, prepared: Prepared, plan: Plan) -> Verdict:
        return Verdict("removed" if plan.rolls else "would change", f"{len(prepared.changes)} files restored")


class Status(Verb):
    reads, has_secrets, passes_over = Looking, False, True

    def begin(self) -> Result:
        node, reading = self.node, self.link.ask(status.describe, self.link.expected)
        node.reading, node.snapshot, found = reading, reading.snapshot, reading.status
        node.kernels = records.Rehearsed(found.left_out, [])
        summary = f"release {found.release}" if found.release else "never deployed"
        node.verdict = Verdict("ok", f"{summary}, {wording.stopped(found.stop)}" if found.stop else summary)
        if problem := wording.status_problem(found, self.settings.fail_on_drift):
            node.fail(problem)
        return {}


class Logs(Verb):
    reads, passes_over = Looking, True

    def begin(self) -> Result:
        log = self.link.ask(status.log, self.link.expected, self.settings.log_lines)
        lines = [f"{self.node.host} | {line}" for line in log.text.splitlines()]
        self.node.verdict = Verdict("ok", f"{len(lines)} lines", log.release, lines, {"log": log.text})
        self.node.heard = log.heard
        return {}


class History(Verb):
    reads, has_secrets, passes_over = Looking, False, True

    def begin(self) -> Result:
        past = self.link.ask(status.read_events, self.link.expected)
        self.node.events, self.node.heard = past.events, past.heard
        self.node.verdict = Verdict("ok", wording.counted(len(past.events), "run"))
        return {}


VERBS: dict[str, type[Verb]] = {
    each.__name__.lower(): each for each in (Deploy, Rollback, Restart, Start, Stop, Remove, Status, Logs, History)
}


def of(node: Outcome) -> type[Verb]:
    return VERBS.get(node.verb, Verb)
